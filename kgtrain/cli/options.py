"""Options and output that several commands share."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from kgtrain.config.schema import Config

as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
run = click.argument("run")
device = click.option("--device", default="auto", show_default=True, help="auto, cpu or a GPU's number.")
skip_unknown = click.option("--skip-unknown", is_flag=True, help="Go on without the names that the model lacks.")
overrides = click.argument("overrides", nargs=-1, metavar="[SECTION.KEY=VALUE]...")


def show(result: dict[str, Any], describe: Callable[[dict[str, Any]], str], as_json: bool) -> None:
    print(json.dumps(result) if as_json else describe(result))


def reading(overrides: tuple[str, ...], data: str | None = None) -> "Config":
    """For a command that reads triples and trains nothing."""
    from kgtrain.config.files import load_config

    config = load_config(None, overrides, data)
    if others := [key for key in config.flat(given_only=True) if not key.startswith("data.")]:
        raise click.UsageError(f"{others[0]} has no meaning here. This command takes only data.* settings.")
    return config
