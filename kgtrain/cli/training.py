"""The commands `train`, `eval` and `settings`."""

from typing import Any

import click

from kgtrain.cli import options
from kgtrain.errors import RunInterrupted


@click.command()
@click.option("--config", "file", metavar="FILE", help="A YAML file of settings.")
@click.option("--data", metavar="PATH|NAME", help="A folder, a file or a data set's name. Replaces configured inputs.")
@click.option("--out", metavar="RUN", help="The run folder.  [default: a new numbered folder under runs/]")
@click.option("--resume", is_flag=True, help="Start, continue or report the run in --out.")
@click.option("--overwrite", is_flag=True, help="Replace the run in --out.")
@click.option("--dry-run", is_flag=True, help="Print the resolved settings and what they need, and train nothing.")
@options.as_json
@options.overrides
def train(file: str | None, data: str | None, overrides: tuple[str, ...], as_json: bool, **run: Any) -> None:
    """Train a model and rank its held-out triples.

    Settings that are not given are chosen from the graph. `kgtrain settings` lists them all.
    """
    from kgtrain.config_file import load_config

    config = load_config(file, overrides, data)

    from kgtrain.api import descriptions, training

    try:
        result = training.train(config, **run)
    except RunInterrupted as interruption:
        if as_json:
            options.show(interruption.result, str, as_json)
        raise
    options.show(result, descriptions.describe_dry_run if run["dry_run"] else descriptions.describe_training, as_json)


@click.command("eval")
@options.run
@click.option("--split", type=click.Choice(["test", "valid", "train"]), default="test", show_default=True)
@click.option("--raw", is_flag=True, help="Let other true answers compete, instead of filtering them out.")
@click.option("--ties", type=click.Choice(["mean", "pessimistic", "optimistic"]), default="mean", show_default=True)
@click.option("--by", type=click.Choice(["relation", "side"]), multiple=True, help="Add metrics for each of these.")
@click.option("--typed/--untyped", default=None, help="Rank within the answer's type.  [default: as the run did]")
@click.option("--sample", type=click.IntRange(0), default=0, metavar="N", help="Rank a fixed sample of N triples.")
@click.option("--sample-candidates", type=click.IntRange(0), default=0, metavar="N", help="Rank against N entities.")
@options.device
@options.as_json
def evaluate(run: str, device: str, as_json: bool, **protocol: Any) -> None:
    """Rank held-out triples with a run's best model."""
    from kgtrain.api.descriptions import describe_ranking
    from kgtrain.api.trained_model import load

    options.show(load(run, device).evaluate(**protocol), describe_ranking, as_json)


@click.command()
def settings() -> None:
    """List every setting, with its default and its meaning."""
    from kgtrain.config_reference import settings_reference

    print(settings_reference(), end="")


COMMANDS = [train, evaluate, settings]
