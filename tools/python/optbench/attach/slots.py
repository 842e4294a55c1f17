"""Gives each of a job's optimizers a folder: the first the trace's own, the next optimizer-2."""

import contextlib
import errno
import fcntl
import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from optbench.placement import rank_and_world


@dataclass
class Tenant:
    """An optimizer, as far as its folder depends on it. It outlives the optimizer, because when
    that is freed differs from rank to rank, and all ranks must choose alike."""

    born: int  # this and `last_step` are ticks of one clock
    kind: str = ""
    names: frozenset[str] = field(default_factory=frozenset)
    last_step: int = 0

    def succeeds(self, other: "Tenant") -> bool:
        """Whether it was made to take the other's place, as when a job resumes in one process."""
        is_alike = self.kind == other.kind and self.names == other.names
        return is_alike and self.born > other.last_step


class Slots:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tenants: dict[Path, Tenant] = {}
        self.locks: list[IO[bytes]] = []

    def take(self, tenant: Tenant) -> Path:
        path = next((path for path, old in self.tenants.items() if tenant.succeeds(old)), None)
        others = (self.folder / f"optimizer-{number}" for number in itertools.count(2))
        paths = itertools.chain([self.folder], others)
        path = path or next(path for path in paths if path not in self.tenants and self._lock(path))
        self.tenants[path] = tenant
        return path

    def _lock(self, path: Path) -> bool:
        """Keeps out processes that train side by side, and are not ranks of one job."""
        if rank_and_world()[1] > 1:
            return True
        with contextlib.ExitStack() as stack:
            try:
                path.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((path / ".lock").open("ab"))
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                # Some file systems have no locks. Any other failure recurs, and is reported then.
                return not (isinstance(error, BlockingIOError) and error.errno == errno.EAGAIN)
            self.locks.append(lock)
            stack.pop_all()
        return True
