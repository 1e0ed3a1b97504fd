"""Ties a process to the supervisor's life and to its cores, then becomes the given command.

    python launch.py SUPERVISOR_PID CORE,CORE,... COMMAND...

It is a program of its own because code between fork and exec is unsafe in a parent with threads.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def launch(supervisor_pid: str, cores: str, *command: str) -> None:
    if sys.platform == "linux":
        # Not SIGTERM: the store dies at the same moment, so nothing could be handed back to it.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if cores:
            os.sched_setaffinity(0, map(int, cores.split(",")))
    if os.getppid() != int(supervisor_pid):  # it died before the tie was made
        sys.exit(1)
    os.execv(command[0], command)


if __name__ == "__main__":
    launch(*sys.argv[1:])
