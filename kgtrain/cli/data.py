"""The commands `inspect` and `split`."""

from pathlib import Path
from typing import Any

import click

from kgtrain.cli import options


@click.command(cls=options.Command)
@click.argument("data", metavar="PATH|NAME")
@options.overrides
@options.as_json
def inspect(data: str, overrides: tuple[str, ...], as_json: bool) -> None:
    """Show how triples are read, and what is in them."""
    from kgtrain.pipeline import preparing

    options.show(preparing.inspect(options.reading(overrides, data).data), preparing.describe_inspection, as_json)


@click.command(cls=options.Command)
@click.argument("file")
@click.option("--out", required=True, metavar="DIR", help="A new folder for the three files.")
@click.option("--seed", metavar="N", help="The same seed gives the same split.  [default: 0]")
@click.option("--valid", "valid_share", metavar="SHARE", help="Share held out for validation.  [default: 0.05]")
@click.option("--test", "test_share", metavar="SHARE", help="Share held out for testing.  [default: 0.05]")
@click.option(
    "--relation", "split_relations", multiple=True, metavar="NAME", help="Hold out only this relation. Repeatable."
)
@click.option("--pairs", "split_pairs", is_flag=True, help="Keep all triples between two entities in one split.")
@click.option("--type", "split_type", metavar="TYPE", help="Hold out whole entities of this type.")
@click.option("--folds", metavar="K", help="Write K folders, whose test triples do not overlap.")
@options.overrides
@options.as_json
def split(file: str, out: str, overrides: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Split triples into train, valid and test files.

    Every entity and relation that is held out also stays in training, unless --type is given. With
    data.time=COLUMN, the latest triples are held out.
    """
    from kgtrain.pipeline import preparing

    changes = {f"data.{key}": value for key, value in flags.items() if value}
    config = options.reading(overrides, file).updated(changes, dict.fromkeys(changes, "command line"))
    options.show(preparing.split(config.data, Path(out)), preparing.describe_split, as_json)


COMMANDS = [inspect, split]
