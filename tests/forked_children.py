"""Importing this makes the process fork its workers and updaters, so that they inherit whatever it has planted."""

import os
import signal
import sys
from types import SimpleNamespace

from kgtrain.parallel import child, supervisor


class ForkedChild:
    """As much of `subprocess.Popen` as the supervisor uses."""

    def __init__(self, command, stdin, pass_fds, env, process_group):
        reading, self._stdin = os.pipe()
        self.pid, self._status = os.fork(), None
        if not self.pid:
            os.setpgid(0, 0)
            os.dup2(reading, 0)
            nothing = os.open(os.devnull, os.O_RDWR)
            # Closing the others would free their numbers, which the parent's objects still hold.
            for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, nothing, *pass_fds}:  # noqa: PTH208
                os.dup2(nothing, descriptor)
            sys.argv = command[3:]
            child.main()
        os.close(reading)

    def kill(self):
        if self._status is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self):
        if self._status is None:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._status

    def communicate(self):
        os.close(self._stdin)
        self.wait()


supervisor.subprocess = SimpleNamespace(Popen=ForkedChild, PIPE=None)
