"""`predict`, `score`, `similar` and the options of `eval`, against the slow model."""

import itertools
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from oracles import SlowModel
from support import MODEL_NAMES, SIMULATED, read_tsv, run, start, train, write_tsv

import kgtrain
from kgtrain.kernels import select_kernels
from kgtrain.ranking import top as search
from kgtrain.ranking.scorer import BlockSizes
from kgtrain.ranking.similarity import SimilarityScorer


@pytest.fixture(scope="module")
def trained(small_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("asked") / "run"
    train(small_data, out, "data.type_separator=::", "negatives.typed=false")
    return out


def rows(text):
    header, *lines = (line.split("\t") for line in text.splitlines())
    return [dict(zip(header, line, strict=True)) for line in lines]


def every_score(slow, head_side=False):
    """By (head, relation, tail) ids."""
    return {
        (other, relation, anchor) if head_side else (anchor, relation, other): score
        for anchor, relation in itertools.product(range(len(slow.entities)), range(len(slow.relations)))
        for other, score in enumerate(slow.scores(anchor, relation, head_side))
    }


def ids_of(slow, row):
    return slow.entities.index(row["head"]), slow.relations.index(row["relation"]), slow.entities.index(row["tail"])


@pytest.mark.parametrize("reciprocal", [True, False])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_predict_and_score_agree_with_eval(small_data, name, reciprocal):
    train(small_data, "run", f"model.name={name}", f"model.reciprocal={reciprocal}", "model.gamma=3")
    model, slow = kgtrain.load("run", "cpu"), SlowModel("run")
    model.evaluate(raw=True, ranks="ranks.tsv")
    for row in rows(Path("ranks.tsv").read_text())[::13]:
        side, (head, relation, tail) = row["side"], ids_of(slow, row)
        question = {slot: row[slot] for slot in ("head", "relation", "tail") if slot != side}
        listed = model.predict(**question, top=1000, known="keep").to_pylist()
        (found,) = (hit for hit in listed if hit[side] == row[side])
        # `eval` lets the anchor compete, as the published protocol does. `predict` lists no self-loop.
        anchor = tail if side == "head" else head
        scores = slow.scores(anchor, relation, side == "head")
        assert found["rank"] == float(row["rank"]) - (scores[anchor] > scores[head + tail - anchor])
        expected = (
            slow.scores(tail, relation, True)[head] if side == "head" else slow.scores(head, relation, False)[tail]
        )
        scored = model.score([(row["head"], row["relation"], row["tail"])], side=side)["score"][0].as_py()
        assert (found["score"], scored) == pytest.approx((expected, expected), abs=1e-4)


@pytest.mark.parametrize("ask", ["head", "relation", "tail"])
@pytest.mark.parametrize("per", [(), ("head",), ("relation",), ("tail",), ("head", "relation"), ("head", "tail")])
def test_every_grouping_gives_the_exact_best(trained, monkeypatch, ask, per):
    monkeypatch.setattr(search, "_MOST_QUERIES", 7)
    monkeypatch.setattr(search, "_MOST_PENDING", 50)
    monkeypatch.setattr("kgtrain.ranking.scorer._CPU_SIZES", BlockSizes(3, 4, 2**10))
    slow, heads, tails = SlowModel(trained), [9, 3, 40, 7, 22], [50, 1, 8, 33, 12, 2, 19, 44, 5]
    groups = {}
    for triple, score in every_score(slow, ask == "head").items():
        if triple[0] in heads and triple[2] in tails and triple not in slow.known:
            key = tuple(part for part, slot in zip(triple, ("head", "relation", "tail"), strict=True) if slot in per)
            groups.setdefault(key, []).append((-score, triple))
    expected = {(triple, rank) for cells in groups.values() for rank, (_, triple) in enumerate(sorted(cells)[:3], 1)}
    names = [[slow.entities[entity] for entity in side] for side in (heads, tails)]
    found = kgtrain.load(trained, "cpu").predict(names[0], None, names[1], top=3, ask=ask, per=per).to_pylist()
    assert {(ids_of(slow, row), row["rank"]) for row in found} == expected
    assert len(found) == len(expected)


@pytest.mark.parametrize(("entities", "levels", "block"), [(300, 2, 64), (20_100, 2, 2**15), (16_600, 400, 2**15)])
def test_ties_go_to_the_earlier_entity(entities, levels, block):
    vectors = torch.tensor(np.random.default_rng(0).integers(0, levels, (entities, 3)), dtype=torch.float32)
    vectors[-1] += 1  # The best of some queries is in a last, short stretch.
    scorer = SimilarityScorer(vectors, "dot", select_kernels(torch.device("cpu")))
    scorer.sizes = BlockSizes(8, block, 2**20)
    (hits,) = search.Search(np.arange(20), np.zeros(1, int), None, False, {search.ANCHOR}, 7).run(scorer)
    expected = np.argsort(-(vectors[:20] @ vectors.T).numpy(), kind="stable")[:, :7]
    np.testing.assert_array_equal(hits.candidates.reshape(20, 7), expected)


def test_ranking_one_type_against_a_list(cli, trained):
    slow = SlowModel(trained)
    Path("diseases.txt").write_bytes(b"\xef\xbb\xbfg3::0\r\n\r\n g3::1\r\ng4::2")
    write_tsv("labels.tsv", [("g1::0", "Aspirin, 100 mg")])
    question = "--tails", "diseases.txt", "--type", "g1", "--best-per-candidate", "--known", "mark"
    found = rows(cli("predict", trained, *question, "--labels", "labels.tsv").out)
    best = {}
    for triple, _ in sorted(every_score(slow, True).items(), key=lambda item: -item[1]):
        if slow.entities[triple[0]].startswith("g1::") and slow.entities[triple[2]] in ("g3::0", "g3::1", "g4::2"):
            best.setdefault(triple[0], triple)
    assert [ids_of(slow, row) for row in found] == list(best.values())
    assert [row["known"] == "true" for row in found] == [triple in slow.known for triple in best.values()]
    assert {row["head_label"] for row in found} == {"Aspirin, 100 mg", "g1::1", "g1::2", "g1::3", "g1::4"}


def test_a_list_for_each_given_slot_and_one_over_the_open_ones(cli, trained):
    assert [row["rank"] for row in rows(cli("predict", trained, "--head", "g0::0", "--top", 2).out)] == ["1", "2"]
    found = rows(cli("predict", trained, "--head", "g5::0", "--head", "g0::0", "--relation", "r1", "--top", 1).out)
    assert [row["head"] for row in found] == ["g5::0", "g0::0"]


SIMILARITIES = {
    "cosine": lambda x, y: y @ x / np.linalg.norm(x) / np.linalg.norm(y, axis=1),
    "dot": lambda x, y: y @ x,
    "l1": lambda x, y: -np.abs(x - y).sum(1),
    "l2": lambda x, y: -np.linalg.norm(x - y, axis=1),
    "ext_jaccard": lambda x, y: y @ x / (x @ x + (y * y).sum(1) - y @ x),
}


@pytest.mark.parametrize("metric", SIMILARITIES)
def test_similar(cli, trained, metric):
    slow = SlowModel(trained)
    vectors = slow.tables["entity"].numpy()
    scores = SIMILARITIES[metric](vectors[7], vectors)
    nearest = [entity for entity in np.argsort(-scores) if entity != 7][:4]
    found = rows(cli("similar", trained, slow.entities[7], "--metric", metric, "--top", 4).out)
    assert [row["neighbour"] for row in found] == [slow.entities[entity] for entity in nearest]
    assert [float(row["score"]) for row in found] == pytest.approx(scores[nearest], abs=1e-4)


def test_unknown_names_are_all_listed_or_skipped(cli, trained):
    assert "Did you mean 'g3::0'" in cli("predict", trained, "--head", "G3::0", status=2).err
    triples = [("g1::1", "r0", "g2::0"), ("nobody", "r0", "g2::0"), ("g0::0", "r9", "g2::0"), ("g0::1", "r1", "g2::0")]
    write_tsv("triples.tsv", [*triples, triples[0]])
    message = cli("score", trained, "triples.tsv", status=2).err
    assert all(word in message for word in ("'nobody'", "'r9'", "--skip-unknown"))
    finished = cli("score", trained, "triples.tsv", "--skip-unknown")
    assert [row["head"] for row in rows(finished.out)] == ["g1::1", "g0::1", "g1::1"]
    assert "Skipped 2 of 5 triples" in finished.err


def test_output_pipes_into_head(trained):
    question = "--per", "head", "--per", "relation", "--top", 60, "--known", "keep"
    process = start("predict", trained, *question, fresh=True)
    assert subprocess.check_output(["head", "-1"], stdin=process.stdout) == b"head\trelation\ttail\tscore\trank\n"
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 0)


def test_an_outside_list_ranks_as_the_same_split_does(cli, trained, small_data):
    write_tsv("swapped.tsv", [(tail, head, relation) for head, relation, tail in read_tsv(small_data / "test.tsv")])
    outside = cli("eval", trained, "--triples", "swapped.tsv", "data.columns=thr", "--json").json
    assert outside["mrr"] == cli("eval", trained, "--json").json["mrr"]


def test_both_commands_say_how_to_score_predicted_heads(cli, trained):
    predicted = cli("predict", trained, "--tail", "g3::0")
    Path("heads.tsv").write_text(predicted.out)
    assert "--side head" in predicted.err
    assert "--side head" in cli("score", trained, "heads.tsv").err
    scored = cli("score", trained, "heads.tsv", "--side", "head")
    assert [row["score"] for row in rows(scored.out)] == [row["score"] for row in rows(predicted.out)]


def test_the_callers_loop_keeps_its_own_threads(trained):
    assert {torch.get_num_threads() for _ in kgtrain.load(trained).predict_batches("g0::0")} == {1}


def test_one_long_list_of_candidates_does_not_lengthen_the_others(trained):
    slow, model = SlowModel(trained), kgtrain.load(trained, "cpu")
    triples = [("g0::0", "r0", "g2::0")] * 1000
    write_tsv("lists.tsv", [["g5::0"] * 50_000, *[["g1::1", "g7::0"]] * 999])
    tracemalloc.start()
    result = model.evaluate(triples=triples, tail_candidates="lists.tsv")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    scores = slow.scores(slow.entities.index("g0::0"), slow.relations.index("r0"), False)
    ahead = dict(zip(slow.entities, scores > scores[slow.entities.index("g2::0")], strict=True))
    assert result["mr"] == pytest.approx(1 + 50 * ahead["g5::0"] + 0.999 * (int(ahead["g1::1"]) + ahead["g7::0"]))
    assert peak < 20e6  # Padded lists would take 400 MB.


def test_given_candidates(cli, trained):
    slow, lists = SlowModel(trained), np.random.default_rng(0).integers(0, 60, (2, 60, 9))
    np.savez("ogb.npz", tail_neg=lists[0], head_neg=lists[1])
    write_tsv("tails.tsv", [[slow.entities[entity] for entity in row] for row in lists[0]])
    ranks = []
    for head_side in (False, True):
        for (head, relation, tail), others in zip(slow.splits["test"], lists[int(head_side)], strict=True):
            scores = slow.scores(tail if head_side else head, relation, head_side)
            ranks.append(1 + (scores[others] > scores[head if head_side else tail]).sum())
    both = cli("eval", trained, "--tail-candidates", "ogb.npz", "--head-candidates", "ogb.npz", "--json").json
    assert (both["mr"], both["protocol"]["candidates"]) == (pytest.approx(np.mean(ranks)), "given")
    assert cli("eval", trained, "--tail-candidates", "tails.tsv", "--json").json["mr"] == pytest.approx(
        np.mean(ranks[:60])
    )
    counts = np.bincount(np.array(slow.splits["train"])[:, ::2].ravel())
    answers = np.array(slow.splits["test"])[:, [2, 0]].T[..., None]
    ahead = ((counts[lists] > counts[answers]) + 0.5 * (counts[lists] == counts[answers])) * (lists != answers)
    assert both["baseline"]["mr"] == pytest.approx(1 + ahead.sum(-1).mean())
    assert "lists of tail" in cli("eval", trained, "--split", "train", "--tail-candidates", "ogb.npz", status=2).err


def test_a_gpu_gives_the_same_answers(trained, small_data):
    script = f"""
import kgtrain
answers = []
for model in (kgtrain.load({str(trained)!r}, device) for device in ("cpu", 1)):
    tables = model.predict("g0::0"), model.predict(tail="g0::0", per=["head"], top=1), model.similar("g0::0")
    answers.append([table.drop_columns("score").to_pylist() for table in tables])
    answers[-1] += model.score({str(small_data / "test.tsv")!r})["score"].to_numpy().round(3).tolist()
    answers[-1].append(model.evaluate()["baseline"])
print(answers[0] == answers[1])
"""
    assert run(script, module=("-c",), environment=SIMULATED).out == "True\n"
