"""The entry point of a worker or an updater. It imports nothing heavy until it is safe from signals and orphaning."""

import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from kgtrain.signals import STOP_SIGNALS


def _exit_with_parent() -> None:
    """The parent holds standard input open and never writes to it, so the read ends when the parent does."""
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    # A terminal or a scheduler signals every process. The parent alone reacts, by draining the queue and saving.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    control = Connection(int(sys.argv[1]))

    from kgtrain.errors import describe_failure
    from kgtrain.parallel.memory import loads
    from kgtrain.parallel.queue import PeerLostError

    try:
        loads(control.recv_bytes()).serve(control)
    except (PeerLostError, EOFError, BrokenPipeError):
        pass  # Staying alive lets the parent name the process that really failed.
    except BaseException as error:
        control.send(RuntimeError(describe_failure(error) or traceback.format_exc().strip()))
    _exit_with_parent()


if __name__ == "__main__":
    main()
