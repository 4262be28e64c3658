"""The commands `inspect` and `split`."""

from pathlib import Path

import click

from kgtrain.cli import options


@click.command(cls=options.Command)
@click.argument("data", metavar="PATH|NAME")
@options.overrides
@options.as_json
def inspect(data: str, overrides: tuple[str, ...], as_json: bool) -> None:
    """Show how triples are read, and what is in them."""
    from kgtrain.api import preparing

    options.show(preparing.inspect(options.reading(overrides, data).data), preparing.describe_inspection, as_json)


@click.command(cls=options.Command)
@click.argument("file")
@click.option("--out", required=True, metavar="DIR", help="A new folder for the three files.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--valid", metavar="SHARE", help="Share held out for validation.  [default: 0.05]")
@click.option("--test", metavar="SHARE", help="Share held out for testing.  [default: 0.05]")
@click.option("--relation", "relations", multiple=True, metavar="NAME", help="Hold out only this relation. Repeatable.")
@click.option("--pairs", is_flag=True, help="Keep all triples between two entities in one split.")
@options.overrides
@options.as_json
def split(
    file: str,
    out: str,
    seed: int,
    valid: str | None,
    test: str | None,
    relations: tuple[str, ...],
    pairs: bool,
    overrides: tuple[str, ...],
    as_json: bool,
) -> None:
    """Split triples into train, valid and test files.

    Every entity and relation that is held out also stays in training.
    """
    from kgtrain.api import preparing

    flags = {"valid_share": valid, "test_share": test, "split_relations": relations, "split_pairs": pairs}
    changes = {f"data.{key}": value for key, value in flags.items() if value}
    config = options.reading(overrides, file).updated(changes, dict.fromkeys(changes, "command line"))
    options.show(preparing.split(config.data, seed, Path(out)), preparing.describe_split, as_json)


COMMANDS = [inspect, split]
