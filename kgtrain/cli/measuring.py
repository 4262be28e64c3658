"""The commands `eval`, `compare` and `calibrate`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from kgtrain.cli import options

if TYPE_CHECKING:
    from kgtrain.config.schema import Config

_PROTOCOL = (
    click.option("--split", type=click.Choice(["test", "valid", "train"]), default="test", show_default=True),
    click.option("--triples", metavar="FILE", help="Rank these instead of a split."),
    click.option("--relation", multiple=True, metavar="NAME", help="Rank only this relation's triples. Repeatable."),
    click.option("--side", type=click.Choice(["tail", "head", "both"]), help="Ask only for tails, or only for heads."),
    click.option("--among", metavar="FILE", help="Rank against these entities only, given one on each line."),
    click.option("--everything", is_flag=True, help="Ignore the relations, side and list that the run validated by."),
    click.option("--raw", is_flag=True, help="Let other true answers compete, instead of filtering them out."),
    click.option("--ties", type=click.Choice(["mean", "pessimistic", "optimistic"]), default="mean", show_default=True),
    click.option("--by", type=click.Choice(["relation", "side"]), multiple=True, help="Add metrics for each of these."),
    click.option("--typed/--untyped", default=None, help="Rank within the answer's type.  [default: as the run did]"),
    click.option("--sample", type=click.IntRange(0), default=0, metavar="N", help="Rank a fixed sample of N triples."),
    click.option(
        "--sample-candidates", type=click.IntRange(0), default=0, metavar="N", help="Rank against N entities."
    ),
    click.option(
        "--tail-candidates", metavar="FILE", help="Each triple's own candidate tails: .npy, .npz or lines of names."
    ),
    click.option("--head-candidates", metavar="FILE", help="The same for heads."),
    click.option("--negatives", metavar="FILE", help="Also tell the triples from these false ones."),
    click.option("--baseline/--no-baseline", default=True, show_default=True, help="Also rank by counts alone."),
    options.rerank,
    options.skip_unknown,
    options.device,
)


def _protocol(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_PROTOCOL):
        command = option(command)
    return command


def _reading(overrides: tuple[str, ...], *files: str | None) -> "Config":
    if overrides and not any(files):
        raise click.UsageError(
            f"{overrides[0]} is unexpected. Settings here only say how to read --triples or --negatives."
        )
    return options.reading(overrides)


@click.command("eval", cls=options.Command)
@options.run
@_protocol
@click.option("--ranks", metavar="FILE", help="Write each query's rank to this new file.")
@options.as_json
@options.overrides
def evaluate(run: str, device: str, as_json: bool, overrides: tuple[str, ...], **protocol: Any) -> None:
    """Rank held-out triples with a run's best model."""
    reading = _reading(overrides, protocol["triples"], protocol["negatives"])

    from kgtrain.api.descriptions import describe_ranking
    from kgtrain.api.trained_model import load_for_command

    options.show(load_for_command(run, device).evaluate(reading=reading, **protocol), describe_ranking, as_json)


@click.command(cls=options.Command)
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@_protocol
@options.as_json
def compare(runs: tuple[str, ...], as_json: bool, **protocol: Any) -> None:
    """Rank the same triples with several runs, and say which differences are more than noise."""
    overrides = tuple(word for word in runs if word.startswith("data.") and "=" in word)
    reading = _reading(overrides, protocol["triples"], protocol["negatives"])

    from kgtrain.api import comparing, descriptions

    result = comparing.compare([run for run in runs if run not in overrides], reading=reading, **protocol)
    options.show(result, descriptions.describe_comparison, as_json)


@click.command(cls=options.Command)
@options.run
@click.option("--negatives", metavar="FILE", help="False triples for validation.  [default: random ones]")
@click.option(
    "--base-rate", type=float, metavar="SHARE", help="The share of true triples among those you will ask about."
)
@options.skip_unknown
@options.device
@options.as_json
@options.overrides
def calibrate(run: str, as_json: bool, overrides: tuple[str, ...], **how: Any) -> None:
    """Fit a map from scores to probabilities, on validation triples.

    From then on, predict and `score --probability` show them.
    """
    reading = _reading(overrides, how["negatives"])

    from kgtrain.api import calibrating, descriptions

    options.show(calibrating.calibrate(run, reading=reading, **how), descriptions.describe_calibration, as_json)


COMMANDS = [evaluate, compare, calibrate]
