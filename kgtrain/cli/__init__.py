"""The command line. Commands parse, call and print; they import the rest of the package only when they run."""

import io
import os
import signal
import sys
from types import FrameType
from typing import NoReturn

import click

from kgtrain.cli import asking, data, exchange, training
from kgtrain.errors import KgtrainError, ReportedElsewhere, RunInterrupted, describe_failure
from kgtrain.version import __version__


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="kgtrain")
def cli() -> None:
    """Train knowledge-graph embeddings, and put them to work.

    Try: kgtrain train --data geo
    """
    from kgtrain.console import show_notes

    show_notes()


for command in (*training.COMMANDS, *data.COMMANDS, *asking.COMMANDS, *exchange.COMMANDS):
    cli.add_command(command)


def _terminate(number: int, _frame: FrameType | None) -> NoReturn:
    """Unwind, so that child processes and partial files go."""
    raise SystemExit(128 + number)


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, _terminate)
    # Arrow's own allocator sets a gigabyte aside at once, which counts against a job's `ulimit -d` or `-v`.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # Names are UTF-8 under any locale.
    try:
        with cli.make_context("kgtrain", sys.argv[1:]) as context:
            cli.invoke(context)
        sys.stdout.flush()
        status = 0
    except click.exceptions.Exit as request:
        status = request.exit_code
    except click.ClickException as error:
        error.show()
        status = error.exit_code
    except KeyboardInterrupt:
        click.echo("interrupted", err=True)
        status = 128 + signal.SIGINT
    except BrokenPipeError:  # The reader has all that it wants, as `head` soon does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    except ReportedElsewhere as error:
        status = error.exit_status
    except Exception as error:
        if (message := describe_failure(error)) is None:
            raise
        click.echo(message if isinstance(error, RunInterrupted) else f"error: {message}", err=True)
        status = error.exit_status if isinstance(error, KgtrainError) else 1
    sys.exit(status)
