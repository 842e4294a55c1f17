"""One rank's files in a trace's folder: their numbers, and what a job takes over from the last."""

import struct
import sys
import warnings
import weakref
from pathlib import Path
from typing import Any

from optbench import trace_file
from optbench.adapters.adapter import Adapter
from optbench.placement import rank_and_world
from optbench.sampling import sample
from optbench.snapshot import Snapshot, Tracked

_LATEST: "weakref.WeakValueDictionary[Path, TraceFolder]" = weakref.WeakValueDictionary()


def _counts_after(path: Path, adapter: Adapter, tracked: list[Tracked]) -> dict[int, int] | None:
    """Each parameter's updates, by id, if that step has led to just these weights."""
    last = trace_file.SavedStep(path)
    entries = last.value("tensors", {})
    steps = last.value("steps", {})
    counts = {}
    has_moved = False
    for item in tracked:
        weights = sample(
            adapter.state(item.param)["param"], entries.get(item.name, {}).get("ranges")
        )
        saved = last.data(f"after/param/{item.name}")
        if saved != trace_file.bytes_of(weights):
            return None
        has_moved |= saved != last.data(f"before/param/{item.name}")
        was_updated = f"grad/{item.name}" in last.header and not last.value("skipped", False)
        counts[id(item.param)] = steps.get(item.name, last.value("step", 1)) - 1 + was_updated
    # Weights that did not move may as well be a fresh run's.
    return counts if has_moved else None


class TraceFolder:
    def __init__(self, path: Path, base: int) -> None:
        self.path = path
        self.base = base  # a file's number, less its attempt's
        self.files: list[Path] = []
        self.rank, self.world = rank_and_world()
        self.is_superseded = False
        path.mkdir(parents=True, exist_ok=True)

    def begin(self, adapter: Adapter, tracked: list[Tracked], may_join: bool) -> dict[int, int]:
        """Numbers this job's files after any that are there. Gives the counts, if it goes on from
        the last of those."""
        if earlier := _LATEST.get(self.path.resolve()):
            earlier.is_superseded = True
        _LATEST[self.path.resolve()] = self
        files = trace_file.files_of(self.path, self.rank)
        if not files:
            return {}
        last = max(files)
        try:
            counts = _counts_after(files[last], adapter, tracked) if may_join else None
        except (OSError, ValueError, KeyError, struct.error):
            counts = None  # `optbench check` says what is wrong with it.
        # With other weights it is not the next step, and a gap keeps the two apart.
        self.base = max(self.base, last + 1) if counts is None else last
        return counts or {}

    def require_own(self) -> None:
        if self.is_superseded:
            raise RuntimeError(f"two optimizers record into {self.path}; give each its own folder")

    def save(self, attempt: int, snapshot: Snapshot, metadata: dict[str, Any]) -> None:
        path = self.path / trace_file.file_name(self.base + attempt, self.rank, self.world)
        try:
            trace_file.write(
                path, snapshot.tensors, metadata | {"rank": self.rank, "world_size": self.world}
            )
        except OSError as error:
            # A full disk must not end the training.
            warnings.warn(f"optbench: cannot save {path}: {error}", RuntimeWarning, stacklevel=2)
            return
        if not self.files and self.rank == 0:
            print(
                f"optbench: recording {100 * snapshot.coverage:.3g}% of {snapshot.elements:,} "
                f"elements ({path.stat().st_size / 2**20:.1f} MiB a step) in {self.path}",
                file=sys.stderr,
            )
        self.files.append(path)
