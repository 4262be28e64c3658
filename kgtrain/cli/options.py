"""Options and output that several commands share."""

import json
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from kgtrain.config.schema import Config

as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
run = click.argument("run")
device = click.option(
    "--device",
    default="auto",
    show_default=True,
    help="auto, cpu or a GPU's number. With auto, a large ranking uses every idle GPU.",
)
skip_unknown = click.option("--skip-unknown", is_flag=True, help="Go on without the names that the model lacks.")
rerank = click.option(
    "--no-rerank",
    "rerank",
    is_flag=True,
    callback=lambda _context, _option, given: not given,
    help="Use the vectors alone.",
)
overrides = click.argument("overrides", nargs=-1, metavar="[SECTION.KEY=VALUE]...")
# Dropping the value of such an option would drop some of the user's data.
_INPUTS = ("FILE", "PATH|NAME", "RUN", "TYPE")


class Command(click.Command):
    """click keeps the last value of an option that is given twice, and says nothing."""

    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        given = self.make_parser(context).parse_args(list(arguments))[2]
        for option in (each for each in self.params if isinstance(each, click.Option) and given.count(each) > 1):
            if option.multiple or option.is_flag:
                continue
            if option.metavar in _INPUTS and option.name != "out":
                hint = " For several files, use a glob or data.train=[a,b]." if option.name == "data" else ""
                raise click.UsageError(f"{option.opts[0]} is given more than once. Keep one.{hint}", context)
            print(f"warning: {option.opts[0]} is given more than once, and the last counts.", file=sys.stderr)
        return super().parse_args(context, arguments)


def show(result: dict[str, Any], describe: Callable[[dict[str, Any]], str], as_json: bool) -> None:
    print(json.dumps(result) if as_json else describe(result), flush=True)


def section(name: str, overrides: tuple[str, ...], data: str | None = None) -> "Config":
    """For a command that takes the settings of one section."""
    from kgtrain.config.files import load_config

    config = load_config(None, overrides, data)
    if others := [key for key in config.flat(given_only=True) if not key.startswith(f"{name}.")]:
        raise click.UsageError(f"{others[0]} has no meaning here. This command takes only {name}.* settings.")
    return config


def reading(overrides: tuple[str, ...], data: str | None = None) -> "Config":
    """For a command that reads triples and trains nothing."""
    return section("data", overrides, data)
