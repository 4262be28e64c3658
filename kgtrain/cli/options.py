"""Options and output that several commands share."""

import json
from collections.abc import Callable
from typing import Any

import click

as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
run = click.argument("run")
device = click.option("--device", default="auto", show_default=True, help="auto, cpu or a GPU's number.")
overrides = click.argument("overrides", nargs=-1, metavar="[SECTION.KEY=VALUE]...")


def show(result: dict[str, Any], describe: Callable[[dict[str, Any]], str], as_json: bool) -> None:
    print(json.dumps(result) if as_json else describe(result))
