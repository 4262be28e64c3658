"""The commands `train`, `update`, `tune`, `ensemble`, `check` and `settings`."""

import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from kgtrain.cli import options
from kgtrain.errors import RunError, RunInterrupted

FROZEN = click.Choice(["entities", "relations", "all"])


@click.command(cls=options.Command)
@click.option("--config", "file", metavar="FILE", help="A YAML file of settings.")
@click.option("--data", metavar="PATH|NAME", help="A folder, a file or a data set's name. Replaces configured inputs.")
@click.option("--out", metavar="RUN", help="The run folder.  [default: a new numbered folder under runs/]")
@click.option("--resume", is_flag=True, help="Start, continue or report the run in --out.")
@click.option("--overwrite", is_flag=True, help="Replace the run in --out.")
@click.option("--init-from", metavar="RUN", help="Start from this run's rows and recipe, matched by name.")
@click.option("--init-vectors", metavar="FILE", help="Start the entities from these named vectors.")
@click.option(
    "--freeze",
    type=FROZEN,
    help="Keep these rows as they are. `relations` is for a whole new graph, and carries the re-ranker over too.",
)
@click.option("--rerank", is_flag=True, help="Then fit a re-ranker, as `kgtrain rerank` does.")
@click.option("--seeds", type=int, metavar="N", help="Train with N seeds on one split, and join them in an ensemble.")
@click.option("--dry-run", is_flag=True, help="Print the resolved settings and what they need, and train nothing.")
@options.as_json
@options.overrides
def train(file: str | None, data: str | None, overrides: tuple[str, ...], as_json: bool, **run: Any) -> None:
    """Train a model and rank its held-out triples.

    Settings that are not given are chosen from the graph. `kgtrain settings` lists them all.
    """
    from kgtrain.config.files import load_config

    flags = {"run": run.pop("init_from"), "vectors": run.pop("init_vectors"), "freeze": run.pop("freeze")}
    config = load_config(file, [*overrides, *_init_settings(flags)], data)
    if (seeds := run.pop("seeds")) is None or run["dry_run"]:
        from kgtrain.api import training

        return _show_training(partial(training.train, config), as_json, **run)

    from kgtrain.tuning.descriptions import describe_seeds
    from kgtrain.tuning.seeds import train_seeds

    del run["dry_run"]
    return options.show(train_seeds(config, seeds, **run), describe_seeds, as_json)


@click.command(cls=options.Command)
@options.run
@click.argument("file", required=False)
@click.option("--out", required=True, metavar="RUN", help="The new run folder.")
@click.option("--remove", metavar="FILE", help="Take these triples out of every split.")
@click.option("--remove-entities", metavar="FILE", help="Take these entities out for good, one on each line.")
@click.option("--afresh", is_flag=True, help="Keep no old row, so that nothing removed has shaped the model.")
@click.option("--freeze", type=FROZEN, help="Keep these old rows as they are. With `all`, new entities are folded in.")
@click.option("--resume", is_flag=True, help="Start, continue or report the run in --out.")
@click.option("--overwrite", is_flag=True, help="Replace the run in --out.")
@click.option("--rerank", is_flag=True, help="Then fit a re-ranker, as `kgtrain rerank` does.")
@click.option("--dry-run", is_flag=True, help="Print the resolved settings and what they need, and train nothing.")
@options.as_json
@options.overrides
def update(run: str, file: str | None, overrides: tuple[str, ...], as_json: bool, **how: Any) -> None:
    """Add the triples in FILE to a run's graph, take others out, and go on training.

    The new run keeps the old one's entities, held-out triples and recipe. Its re-ranker and probabilities are fitted
    again. The old run is not changed.
    """
    from kgtrain.config.files import load_config

    if file and re.match(r"\w+\.\w+=", file) and not Path(file).exists():  # There is no FILE, but a setting.
        overrides, file = (file, *overrides), None
    config = load_config(None, [*overrides, *_init_settings({"run": run, "graph": "true"})], file)

    from kgtrain.api import training

    _show_training(partial(training.update, config.init.run or run, config=config), as_json, **how)


def _init_settings(flags: dict[str, str | None]) -> list[str]:
    return [f"init.{key}={value}" for key, value in flags.items() if value]


def _show_training(work: Callable[..., dict[str, Any]], as_json: bool, **run: Any) -> None:
    from kgtrain.machine import launch
    from kgtrain.report import text

    try:
        result = work(**run)
    except RunInterrupted as interruption:
        if as_json and interruption.result:
            options.show(interruption.result, str, as_json)
        raise
    if launch().rank == 0:
        describe = text.describe_dry_run if run["dry_run"] else text.describe_training
        options.show(result, describe, as_json)


@click.command(cls=options.Command)
@click.option("--config", "file", metavar="FILE", help="A YAML file of settings, ranges and choices.")
@click.option("--data", metavar="PATH|NAME", help="A folder, a file or a data set's name. Replaces configured inputs.")
@click.option("--out", required=True, metavar="DIR", help="A new folder for the search and its best run.")
@click.option(
    "--budget", metavar="TIME", help="For the whole command, such as 90s or 2h.  [default: 10m, without --trials]"
)
@click.option("--trials", type=click.IntRange(1), metavar="N", help="Stop when the search has this many trials.")
@click.option("--resume", is_flag=True, help="Start or continue the search in --out.")
@options.as_json
@options.overrides
def tune(file: str | None, data: str | None, overrides: tuple[str, ...], as_json: bool, **how: Any) -> None:
    """Search for good settings, and keep the best run.

    Settings that you give stay fixed. One can also have a range, as in train.lr=0.01..1, or choices, as in
    model.name=[complex,rotate].
    """
    started = time.monotonic()

    from kgtrain.config.files import load_search

    config, ranges = load_search(file, overrides, data)

    from kgtrain.tuning import descriptions, search

    options.show(search.tune(config, ranges=ranges, started=started, **how), descriptions.describe_search, as_json)


@click.command(cls=options.Command)
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option("--out", required=True, metavar="RUN", help="The new run folder.")
@click.option("--overwrite", is_flag=True, help="Replace the run in --out.")
@options.device
@options.as_json
def ensemble(as_json: bool, **how: Any) -> None:
    """Join runs of one graph into a run whose score is the mean of theirs."""
    from kgtrain.api import ensembling
    from kgtrain.report import text

    options.show(ensembling.ensemble(**how), text.describe_ensemble, as_json)


@click.command(cls=options.Command)
@options.device
@options.as_json
def check(device: str, as_json: bool) -> None:
    """Compare every model and mode with plain torch on this machine, and time them.

    The exit status is 1 if any differs or crashes. The output is meant for a bug report.
    """
    from kgtrain.checking import survey

    result = survey.check(device)
    options.show(result, survey.describe_check, as_json)
    if not result["passed"]:
        raise RunError(
            "a check failed. On a GPU, training leaves out what fails. On a CPU, set train.kernels=reference."
        )


@click.command(cls=options.Command)
def settings() -> None:
    """List every setting, with its default and its meaning."""
    from kgtrain.config.reference import settings_reference

    print(settings_reference(), end="")


COMMANDS = [train, update, tune, ensemble, check, settings]
