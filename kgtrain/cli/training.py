"""The commands `train`, `update`, `eval`, `check` and `settings`."""

from typing import TYPE_CHECKING, Any

import click

from kgtrain.cli import options
from kgtrain.errors import RunError, RunInterrupted

if TYPE_CHECKING:
    from kgtrain.config.schema import Config


@click.command(cls=options.Command)
@click.option("--config", "file", metavar="FILE", help="A YAML file of settings.")
@click.option("--data", metavar="PATH|NAME", help="A folder, a file or a data set's name. Replaces configured inputs.")
@click.option("--out", metavar="RUN", help="The run folder.  [default: a new numbered folder under runs/]")
@click.option("--resume", is_flag=True, help="Start, continue or report the run in --out.")
@click.option("--overwrite", is_flag=True, help="Replace the run in --out.")
@click.option("--init-from", metavar="RUN", help="Start from this run's rows and recipe, matched by name.")
@click.option("--init-vectors", metavar="FILE", help="Start the entities from these named vectors.")
@click.option("--freeze", type=click.Choice(["entities", "all"]), help="Keep the rows that are taken over as they are.")
@click.option("--rerank", is_flag=True, help="Then fit a re-ranker, as `kgtrain rerank` does.")
@click.option("--dry-run", is_flag=True, help="Print the resolved settings and what they need, and train nothing.")
@options.as_json
@options.overrides
def train(file: str | None, data: str | None, overrides: tuple[str, ...], as_json: bool, **run: Any) -> None:
    """Train a model and rank its held-out triples.

    Settings that are not given are chosen from the graph. `kgtrain settings` lists them all.
    """
    from kgtrain.config.files import load_config

    flags = {"run": run.pop("init_from"), "vectors": run.pop("init_vectors"), "freeze": run.pop("freeze")}
    config = load_config(file, [*overrides, *(f"init.{key}={value}" for key, value in flags.items() if value)], data)
    _train(config, as_json, **run)


@click.command(cls=options.Command)
@options.run
@click.argument("file")
@click.option("--out", required=True, metavar="RUN", help="The new run folder.")
@click.option("--resume", is_flag=True, help="Start, continue or report the run in --out.")
@click.option("--overwrite", is_flag=True, help="Replace the run in --out.")
@click.option("--rerank", is_flag=True, help="Then fit a re-ranker, as `kgtrain rerank` does.")
@click.option("--dry-run", is_flag=True, help="Print the resolved settings and what they need, and train nothing.")
@options.as_json
@options.overrides
def update(run: str, file: str, overrides: tuple[str, ...], as_json: bool, **how: Any) -> None:
    """Add the triples in FILE to a run's graph, and go on training.

    The new run keeps the old one's entities, held-out triples and recipe. The old run is not changed.
    """
    from kgtrain.config.files import load_config

    _train(load_config(None, [*overrides, f"init.run={run}", "init.graph=true"], file), as_json, **how)


def _train(config: "Config", as_json: bool, **run: Any) -> None:
    from kgtrain.api import descriptions, training
    from kgtrain.machine import launch

    try:
        result = training.train(config, **run)
    except RunInterrupted as interruption:
        if as_json and interruption.result:
            options.show(interruption.result, str, as_json)
        raise
    if launch().rank == 0:
        describe = descriptions.describe_dry_run if run["dry_run"] else descriptions.describe_training
        options.show(result, describe, as_json)


@click.command("eval", cls=options.Command)
@options.run
@click.option("--split", type=click.Choice(["test", "valid", "train"]), default="test", show_default=True)
@click.option("--triples", metavar="FILE", help="Rank these instead of a split.")
@click.option("--relation", multiple=True, metavar="NAME", help="Rank only this relation's triples. Repeatable.")
@click.option("--side", type=click.Choice(["tail", "head", "both"]), help="Ask only for tails, or only for heads.")
@click.option("--among", metavar="FILE", help="Rank against these entities only, given one on each line.")
@click.option("--everything", is_flag=True, help="Ignore the relations, side and list that the run validated by.")
@click.option("--raw", is_flag=True, help="Let other true answers compete, instead of filtering them out.")
@click.option("--ties", type=click.Choice(["mean", "pessimistic", "optimistic"]), default="mean", show_default=True)
@click.option("--by", type=click.Choice(["relation", "side"]), multiple=True, help="Add metrics for each of these.")
@click.option("--typed/--untyped", default=None, help="Rank within the answer's type.  [default: as the run did]")
@click.option("--sample", type=click.IntRange(0), default=0, metavar="N", help="Rank a fixed sample of N triples.")
@click.option("--sample-candidates", type=click.IntRange(0), default=0, metavar="N", help="Rank against N entities.")
@click.option(
    "--tail-candidates", metavar="FILE", help="Each triple's own candidate tails: .npy, .npz or lines of names."
)
@click.option("--head-candidates", metavar="FILE", help="The same for heads.")
@click.option("--ranks", metavar="FILE", help="Write each query's rank to this new file.")
@click.option("--baseline/--no-baseline", default=True, show_default=True, help="Also rank by counts alone.")
@options.rerank
@options.skip_unknown
@options.device
@options.as_json
@options.overrides
def evaluate(run: str, device: str, as_json: bool, overrides: tuple[str, ...], **protocol: Any) -> None:
    """Rank held-out triples with a run's best model."""
    if overrides and not protocol["triples"]:
        raise click.UsageError(f"{overrides[0]} is unexpected. Settings here only say how to read --triples.")
    reading = options.reading(overrides)

    from kgtrain.api.descriptions import describe_ranking
    from kgtrain.api.trained_model import load_for_command

    options.show(load_for_command(run, device).evaluate(reading=reading, **protocol), describe_ranking, as_json)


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


COMMANDS = [train, update, evaluate, check, settings]
