"""The commands `eval`, `compare` and `calibrate`."""

from collections.abc import Callable
from dataclasses import Field, fields
from typing import TYPE_CHECKING, Any

import click

from kgtrain.cli import options
from kgtrain.errors import RequirementError
from kgtrain.inference.options import EvalOptions

if TYPE_CHECKING:
    from kgtrain.config.schema import Config


_NUMBERS = {"N": click.IntRange(0), "K": click.IntRange(1)}


def _flag(option: Field) -> Callable[[Callable[..., None]], Callable[..., None]]:
    how, names = dict(option.metadata), "--" + option.name.replace("_", "-")
    if (takes := how.pop("takes")) is None:
        how["is_flag"] = True
    elif isinstance(takes, str):
        how |= {"metavar": takes, "type": _NUMBERS.get(takes, str)}
    else:
        how["type"] = click.Choice(takes)
    if off := how.pop("off", None):
        names += f"/{off}"
    return click.option(names, default=option.default, **how)


def _eval_options(command: Callable[..., None]) -> Callable[..., None]:
    flags = [_flag(option) for option in fields(EvalOptions) if option.metadata]
    for flag in reversed([*flags, options.rerank, options.skip_unknown, options.device]):
        command = flag(command)
    return command


def _reading(overrides: tuple[str, ...], *files: str | None) -> "Config":
    if overrides and not any(files):
        raise click.UsageError(
            f"{overrides[0]} is unexpected. Settings here only say how to read --triples or --negatives."
        )
    return options.reading(overrides)


@click.command("eval", cls=options.Command)
@options.run
@_eval_options
@click.option("--ranks", metavar="FILE", help="Write each query's rank to this new file.")
@options.as_json
@options.overrides
def evaluate(run: str, device: str, as_json: bool, overrides: tuple[str, ...], **chosen: Any) -> None:
    """Rank held-out triples with a run's best model."""
    reading = _reading(overrides, chosen["triples"], chosen["negatives"])

    from kgtrain.api.trained_model import load_for_command
    from kgtrain.report.text import describe_ranking

    options.show(load_for_command(run, device).evaluate(reading=reading, **chosen), describe_ranking, as_json)


@click.command(cls=options.Command)
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@_eval_options
@click.option(
    "--require",
    type=click.Choice(["not-worse"]),
    help="Exit with status 3 if a run is worse than the first, beyond noise.",
)
@options.as_json
def compare(runs: tuple[str, ...], as_json: bool, **chosen: Any) -> None:
    """Rank the same triples with several runs, and say which differences are more than noise."""
    overrides = tuple(word for word in runs if word.startswith("data.") and "=" in word)
    reading = _reading(overrides, chosen["triples"], chosen["negatives"])

    from kgtrain.api import comparing
    from kgtrain.report import text

    try:
        result = comparing.compare([run for run in runs if run not in overrides], reading=reading, **chosen)
    except RequirementError as error:
        options.show(error.result, text.describe_comparison, as_json)
        raise
    options.show(result, text.describe_comparison, as_json)


@click.command(cls=options.Command)
@options.run
@click.option("--negatives", metavar="FILE", help="Fit against these false triples, and not on predict's lists.")
@click.option(
    "--base-rate",
    type=float,
    metavar="SHARE",
    help="The share of true triples among those you will ask about. Without --negatives, the others are random.",
)
@options.skip_unknown
@options.device
@options.as_json
@options.overrides
def calibrate(run: str, as_json: bool, overrides: tuple[str, ...], **how: Any) -> None:
    """Fit a map from scores to probabilities, on the validation triples among what predict lists.

    From then on, predict and `score --probability` show them.
    """
    reading = _reading(overrides, how["negatives"])

    from kgtrain.api import calibrating
    from kgtrain.report import text

    options.show(calibrating.calibrate(run, reading=reading, **how), text.describe_calibration, as_json)


COMMANDS = [evaluate, compare, calibrate]
