"""The command line. Commands parse, call and print; they import the rest of the package only when they run."""

import atexit
import gc
import os
import signal
import sys
from contextlib import ExitStack
from typing import NoReturn

import click

from kgtrain.cli import asking, data, evidence, exchange, measuring, training
from kgtrain.cli.streams import forgiving_streams
from kgtrain.errors import KgtrainError, ReportedElsewhere, RunInterrupted, describe_failure
from kgtrain.signals import signals_to_handle, unwind
from kgtrain.version import __version__

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="kgtrain")
def cli() -> None:
    """Train knowledge-graph embeddings, and put them to work.

    Try: kgtrain train --data geo
    """
    from kgtrain.console import show_notes

    show_notes()


for module in (training, measuring, data, asking, evidence, exchange):
    for command in module.COMMANDS:
        cli.add_command(command)


def main() -> NoReturn:
    # Arrow's own allocator sets a gigabyte aside at once, which counts against a job's `ulimit -d` or `-v`.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # torch and numba bring many objects that live to the end. Searching those for garbage takes seconds.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    with forgiving_streams(), ExitStack() as handlers:
        for number in set(signals_to_handle()) - {signal.SIGINT}:
            handlers.callback(signal.signal, number, signal.signal(number, unwind))
        sys.exit(_exit_status())


def _exit_status() -> int:
    try:
        with cli.make_context("kgtrain", sys.argv[1:]) as context:
            cli.invoke(context)
        sys.stdout.flush()
        return 0
    except click.exceptions.Exit as request:
        return request.exit_code
    except click.ClickException as error:
        error.show(sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except ReportedElsewhere as error:
        return error.exit_status
    except Exception as error:
        if (message := describe_failure(error)) is None:
            raise
        print(message if isinstance(error, RunInterrupted) else f"error: {message}", file=sys.stderr)
        return error.exit_status if isinstance(error, KgtrainError) else 1
