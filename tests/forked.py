"""Real processes that start at once: they are forked from a server that has imported torch and numba already."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["preloaded"])


class Forked:
    """`python -m NAME ...` or `python -c SCRIPT ...` in its own session, with the methods of `subprocess.Popen`."""

    def __init__(self, command, environment, folder):
        self._outputs = tempfile.TemporaryDirectory()
        arguments = command, environment, Path(folder or ".").absolute(), self._outputs.name
        self._process = _CONTEXT.Process(target=_run, args=arguments, daemon=True)
        with mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parent)):  # For the server, if it starts now.
            self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def communicate(self, timeout=None):
        self._process.join(timeout)
        outputs = [Path(self._outputs.name, str(descriptor)).read_text() for descriptor in (1, 2)]
        assert self.returncode is not None, f"timed out: {outputs[1]}"
        return outputs


def _run(command, environment, folder, outputs):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(os.open(f"{outputs}/{descriptor}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    flag, program, *arguments = command
    sys.argv = [flag, *arguments]
    if flag == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, {"__name__": "__main__"})
