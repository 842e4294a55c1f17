"""Keeps the subject's processes from outliving the harness, however that ends.

The process that the harness starts forks at once. Its child serves the harness, and it stays behind
as the keeper. Linux hands the keeper every orphan below it, even one that has begun a session of
its own. When the server ends, or the harness's end of the socket closes, it kills them all.
"""

import contextlib
import ctypes
import os
import resource
import select
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

SOCKET = 3
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
# A signal to the whole process group must leave the keeper alive to clean up after it.
IGNORED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _children() -> Iterator[int]:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            # The command's name, in parentheses, may hold anything. State and parent follow it.
            parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                yield int(pid)


def _end_descendants() -> None:
    """A generation at a time: the children of those that are killed become the keeper's own."""
    with contextlib.suppress(ChildProcessError, PermissionError):
        while True:
            for child in _children():
                os.kill(child, signal.SIGKILL)
            os.wait()


def _kill_at_hang_up(server: int) -> None:
    watcher = select.poll()
    watcher.register(SOCKET, select.POLLRDHUP)
    watcher.poll()
    with contextlib.suppress(ProcessLookupError):
        os.kill(server, signal.SIGKILL)


def _exit_as(status: int) -> NoReturn:
    """The harness reads from the keeper's status how the server ended."""
    if os.WIFSIGNALED(status):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(os.WTERMSIG(status), signal.SIG_DFL)
        os.kill(os.getpid(), os.WTERMSIG(status))
    os._exit(os.WEXITSTATUS(status))


def fork_keeper() -> None:
    """Returns only in the server. Call it before PyTorch is imported, so the keeper stays small."""
    _prctl(PR_SET_CHILD_SUBREAPER, 1)
    # `bench` stops the process group between turns, and a stopped keeper would not see the hang-up.
    _prctl(PR_SET_PDEATHSIG, signal.SIGCONT)
    server = os.fork()
    if server == 0:
        _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        return
    for number in IGNORED:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_kill_at_hang_up, args=(server,), daemon=True).start()
    ended, status = os.wait()
    while ended != server:
        ended, status = os.wait()
    _end_descendants()
    _exit_as(status)
