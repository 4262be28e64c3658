"""The journal of a search, with made-up trials."""

from pathlib import Path

from optuna.distributions import FloatDistribution

from kgtrain.tuning.study import COMPLETE, JOURNAL, STOPPED, Study, TrialRecord


def opened():
    return Study(Path(), {"train.lr": FloatDistribution(-1, 1)}, seed=0)


def begin(study, position):
    handle = study.ask({"train.lr": position})
    study.begin(trial := TrialRecord(len(study.trials) + 1, {}, handle.params, [1, 1], 1.0, 0.0, handle=handle))
    return trial


def complete(study, trial, mrr):
    trial.valid = {"mrr": mrr}
    study.end(trial, COMPLETE)


def test_a_search_that_is_killed_after_any_line_of_its_journal_goes_on_with_the_points_that_it_asks_for():
    """After some of the lines, a point is waiting in Optuna's queue."""
    study = opened()
    for position in (0.25, 0.5):
        complete(study, begin(study, position), position)
    lines = Path(JOURNAL).read_text().splitlines(keepends=True)
    histories = set()
    for count in range(len(lines) + 1):
        Path(JOURNAL).write_text("".join(lines[:count]))
        resumed = opened()
        histories.add(tuple(trial.state for trial in resumed.trials))
        assert [begin(resumed, position).point["train.lr"] for position in (-0.5, -1)] == [-0.5, -1]
    assert histories == {(), (STOPPED,), (COMPLETE,), (COMPLETE, STOPPED), (COMPLETE, COMPLETE)}


def test_a_trial_lags_if_it_is_behind_the_median_from_four_tenths_of_its_steps_on():
    study = opened()
    for mrr in (0.1, 0.2, 0.4, 0.5):
        trial = begin(study, mrr)
        assert not any(study.lags(trial, mrr, share) for share in (0.3, 0.4, 1.0))
        complete(study, trial, mrr)
    behind, ahead = begin(study, -0.5), begin(study, -1)
    assert [study.lags(behind, 0.25, share) for share in (0.3, 0.4, 1.0)] == [False, True, False]
    assert not any(study.lags(ahead, 0.35, share) for share in (0.3, 0.4, 1.0))
