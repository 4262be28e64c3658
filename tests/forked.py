"""Real processes that start at once: they are forked from a server that has imported torch and numba already.

The workers, updaters and trials that kgtrain starts in a test come from there too, unless FRESH_CHILDREN is set. As a
program, this is that server.
"""

import importlib
import json
import os
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace

_PRELOADED = ("cli", "api.training", "api.trained_model", "kernels.cpu", "checking.survey", "parallel.child")
_NUMBER, _MOST_DESCRIPTORS = struct.Struct("q"), 250


class Forked:
    """`python -m NAME ...` or `python -c SCRIPT ...` in its own session, with the methods of `subprocess.Popen`."""

    def __init__(self, command, env, cwd=None, stdin=None, stdout=None, stderr=None, pass_fds=(), process_group=0):
        self.returncode, self.stdin, self.stdout, self._server = None, None, None, socket.socket(socket.AF_UNIX)
        descriptors, spare = {number: number for number in pass_fds}, []
        for number, stream in enumerate((stdin, stdout, stderr)):
            if stream == subprocess.PIPE:
                ends = os.pipe()
                spare.append(stream := ends[number])
                setattr(self, ("stdin", "stdout")[number], open(ends[1 - number], ("wb", "rb")[number]))  # noqa: PTH123, SIM115
            descriptors[number] = number if stream is None else stream if isinstance(stream, int) else stream.fileno()
        words = [word for word in command if word not in (sys.executable, "-P")]
        environment = {**env, "FORK_SERVER": (address := os.environ.get("FORK_SERVER") or _start_server())}
        request = json.dumps([words, environment, str(Path(cwd or ".").absolute()), list(descriptors)]).encode()
        self._server.connect(address)
        socket.send_fds(self._server, [_NUMBER.pack(len(request))], list(descriptors.values()))
        self._server.sendall(request)
        self.pid = _read_number(self._server)
        for descriptor in spare:
            os.close(descriptor)

    def wait(self, timeout=None):
        if self.returncode is None and _readable([self._server], timeout):
            with self._server:
                self.returncode = _read_number(self._server)
        return self.returncode

    def poll(self):
        return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self):
        for stream in filter(None, (self.stdin, self.stdout)):
            stream.close()
        self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.communicate()


class Captured(Forked):
    """With its output in files."""

    def __init__(self, command, environment, folder):
        self._files = [tempfile.TemporaryFile("a+") for _ in range(2)]  # noqa: SIM115
        super().__init__(command, environment, folder, subprocess.PIPE, *self._files)

    def communicate(self, timeout=None):
        self.wait(timeout)
        outputs = [file.seek(0) or file.read() for file in self._files]
        assert self.returncode is not None, f"timed out: {outputs[1]}"
        super().communicate()
        return outputs


def fork_children():
    from kgtrain.checking import isolation
    from kgtrain.parallel import supervisor

    def start(*arguments, **options):
        return (subprocess.Popen if "FRESH_CHILDREN" in os.environ else Forked)(*arguments, **options)

    supervisor.subprocess = isolation.subprocess = SimpleNamespace(Popen=start, PIPE=subprocess.PIPE)


def _readable(files, timeout):
    waiting = select.poll()
    for file in files:
        waiting.register(file, select.POLLIN)
    return [descriptor for descriptor, _ in waiting.poll(None if timeout is None else 1000 * timeout)]


def _read_number(connection):
    return _NUMBER.unpack(connection.recv(_NUMBER.size, socket.MSG_WAITALL))[0]


@cache
def _start_server():
    """It ends with this process, which holds its standard input open."""
    _start_server.folder = tempfile.TemporaryDirectory()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{_start_server.folder.name}/forks")
        listener.listen(128)
        command = [sys.executable, __file__, str(listener.fileno())]
        environment = _ENVIRONMENT | {"PYTHONPATH": str(Path(__file__).parent)}
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        _start_server.process = subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()], **options)
    return address


_ENVIRONMENT = dict(os.environ)  # before any test has changed it


def _serve(listener):
    """Returns only in a new child, with its command. Nothing here may start a thread."""
    from numba.core.registry import cpu_target

    for name in _PRELOADED:
        importlib.import_module(f"kgtrain.{name}")
    cpu_target.target_context.refresh()
    fork_children()
    waiting = {}
    while 0 not in (ready := _readable([0, listener, *waiting], None)):
        for descriptor in ready:
            if descriptor in waiting:
                pid, connection = waiting.pop(descriptor)
                os.close(descriptor)
                with connection, suppress(OSError):
                    connection.send(_NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
                continue
            connection = listener.accept()[0]
            size, descriptors, _, _ = socket.recv_fds(connection, _NUMBER.size, _MOST_DESCRIPTORS)
            command, environment, folder, numbers = json.loads(
                connection.recv(*_NUMBER.unpack(size), socket.MSG_WAITALL)
            )
            if not (pid := os.fork()):
                for each in (listener, connection, *(other for _, other in waiting.values())):
                    each.close()
                for each in waiting:
                    os.close(each)
                _become(environment, folder, dict(zip(numbers, descriptors, strict=True)))
                return command
            for each in descriptors:
                os.close(each)
            connection.send(_NUMBER.pack(pid))
            waiting[os.pidfd_open(pid)] = pid, connection
    for pid, _ in waiting.values():
        os.kill(pid, signal.SIGKILL)
    sys.exit()


def _become(environment, folder, descriptors):
    """`descriptors` maps the numbers that the process expects to those that it has."""
    import fcntl

    import threadpoolctl
    import torch

    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path not in sys.path]
    above = max(*descriptors, *descriptors.values()) + 1
    moved = {number: fcntl.fcntl(each, fcntl.F_DUPFD, above) for number, each in descriptors.items()}
    for each in descriptors.values():
        os.close(each)
    for number, each in moved.items():
        os.dup2(each, number)
        os.close(each)
    for number, name in enumerate(("stdin", "stdout", "stderr")):  # The server's have asked whether they can seek.
        setattr(sys, name, open(number, "w" if number else "r", buffering=1, closefd=False))  # noqa: SIM115
    if count := int(environment.get("OMP_NUM_THREADS", 0)):
        torch.set_num_threads(count)
        threadpoolctl.threadpool_limits(count, "blas")


if __name__ == "__main__":
    flag, program, *arguments = _serve(socket.socket(fileno=int(sys.argv[1])))
    sys.argv = [flag, *arguments]
    if flag == "-m":
        sys.modules.pop(program, None)
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, {"__name__": "__main__"})
