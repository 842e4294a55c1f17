"""One rank's files in a trace's folder: their names, and where a new launch's numbers begin."""

import contextlib
import re
import sys
import uuid
from pathlib import Path
from typing import Any

from torch import Tensor

from optbench import trace_file
from optbench.adapters.adapter import Adapter
from optbench.job_log import JobLog
from optbench.placement import rank_and_world
from optbench.sampling import sample
from optbench.snapshot import Snapshot, Tracked
from optbench.step_record import StepRecord

_LOG = re.compile(r"log-(\d+)(?:\.rank-(\d+))?\.jsonl")
_STEP = re.compile(r"(?:step|passes)-(\d+)(?:\.rank-\d+)?\.safetensors")
_LOGGED_STEP = re.compile(rb'^\{"(?:format".*"first_)?step": (\d+)', re.MULTILINE)
_LOGGED_WORLD = re.compile(rb'"world_size": (\d+)')


def _ends_of(log: Path) -> tuple[bytes, bytes]:
    """The first line, and the last few."""
    with log.open("rb") as file:
        head = file.readline()
        file.seek(max(0, log.stat().st_size - (1 << 16)))
        return head, file.read()


def _ends_with(path: Path, adapter: Adapter, tracked: list[Tracked]) -> bool:
    """Whether the step saved at `path` ended with exactly the current weights."""
    try:
        last = trace_file.SavedStep(path)
        entries = last.value("tensors", {})
        return all(
            last.data(f"after/param/{item.name}")
            == trace_file.bytes_of(
                sample(adapter.state(item.param)["param"], entries.get(item.name, {}).get("ranges"))
            )
            for item in tracked
        )
    except Exception:
        # The answer only chooses a step number. A bad file or state is reported later.
        return False


class TraceFolder:
    """A launch is the life of one recorder, on all ranks. Its steps are numbered after those of
    the launches before it, so that no file is ever overwritten."""

    def __init__(self, path: Path, watch: int | None) -> None:
        self.path, self.watch = path, watch
        self.log: JobLog | None = None
        self.has_failed = False  # if so, nothing more is written
        self.base = 0  # added to an attempt's number to give its file's number
        self.launch = 0
        self.files: list[Path] = []
        self.rank, self.world = rank_and_world()
        # Several ranks get no run id, since agreeing on one would take a collective.
        self.run_id = {"run_id": uuid.uuid4().hex} if self.world == 1 else {}

    def begin(
        self, adapter: Adapter | None, tracked: list[Tracked], start: int | None, ended: int
    ) -> JobLog:
        """`ended` is the number of attempts that the optimizer made before it got this folder."""
        self.path.mkdir(parents=True, exist_ok=True)
        names = [path.name for path in self.path.iterdir()]
        logs: dict[int, dict[int, Path]] = {}
        for match in filter(None, map(_LOG.fullmatch, names)):
            logs.setdefault(int(match[1]), {})[int(match[2] or 0)] = self.path / match[0]
        self.launch, first = self._place_among(logs)
        if first is None:
            last = self._last_step(names, logs)
            path = self._step_path(last)
            goes_on = self.world == 1 and adapter and _ends_with(path, adapter, tracked)
            # If the weights differ, this is not the next step, and a gap in the numbers shows that.
            first = last + 1 if goes_on else max(start or 0, last + (last > 0)) + 1
        self.base = first - 1 - ended
        head = {"first_step": first, "rank": self.rank, "world_size": self.world, "start": start}
        head |= {"watch": self.watch} if self.watch else {}
        self.log = JobLog(self._named(f"log-{self.launch:03}", "jsonl"), head)
        return self.log

    def fail(self, text: str) -> None:
        """Notes the recorder's error, so that the trace has no verdict."""
        self.has_failed = True
        with contextlib.suppress(OSError):
            (self.log or self.begin(None, [], None, 0)).fail(text)

    def log_step(self, attempt: int, lrs: list[Any], loss_scale: Any, skipped: Any) -> None:
        if self.log is not None and self.rank == 0 and not self.has_failed:
            self.log.add_step(self.base + attempt, lrs, loss_scale, skipped)

    def settle(self) -> None:
        if self.log is not None and not self.has_failed:
            self.log.settle()

    def _place_among(self, logs: dict[int, dict[int, Path]]) -> tuple[int, int | None]:
        """The launch's number; and its first step, if another of its ranks has begun it. Ranks
        could agree through a collective, but the recorder must not add one to the job."""
        own = max((number for number, ranks in logs.items() if self.rank in ranks), default=0)
        for number in sorted(number for number in logs if number > own):
            for log in logs[number].values():
                head, _ = _ends_of(log)
                world, first = _LOGGED_WORLD.search(head), _LOGGED_STEP.search(head)
                # A rank that began this very moment may not have written its first line yet.
                if world is None or first is None:
                    return number, None
                if int(world[1]) == self.world:
                    return number, int(first[1])
                break
        return max(logs, default=0) + 1, None

    def _last_step(self, names: list[str], logs: dict[int, dict[int, Path]]) -> int:
        steps = [int(match[1]) for match in map(_STEP.fullmatch, names) if match]
        for number, ranks in logs.items():
            if number < self.launch:
                steps += map(int, _LOGGED_STEP.findall(b"".join(_ends_of(ranks[min(ranks)]))))
        return max(steps, default=0)

    def _named(self, stem: str, extension: str = "safetensors") -> Path:
        return self.path / f"{stem}{f'.rank-{self.rank}' if self.world > 1 else ''}.{extension}"

    def _step_path(self, number: int) -> Path:
        return self._named(f"step-{number:06}")

    def _write(self, path: Path, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
        own = {"rank": self.rank, "world_size": self.world, "launch": self.launch}
        try:
            if not self.has_failed:
                trace_file.write(path, tensors, metadata | own)
        except OSError as error:
            raise OSError(f"cannot save {path}: {error}") from error

    def save_state(
        self, ended: int, kind: str, snapshot: Snapshot, metadata: dict[str, Any]
    ) -> None:
        path = self._named(f"state-{self.base + ended:06}-{kind}")
        self._write(path, snapshot.tensors, metadata | snapshot.metadata())

    def save_step(self, attempt: int, record: StepRecord) -> None:
        if self.has_failed:
            return
        number, snapshot = self.base + attempt, record.snapshot
        # The passes go first, so that whoever finds a step's file finds all of the step.
        if record.passes is not None:
            self._write(self._named(f"passes-{number:06}"), *record.passes)
        path = self._step_path(number)
        self._write(path, snapshot.tensors, record.metadata | snapshot.metadata() | self.run_id)
        if not self.files and self.rank == 0:
            print(
                f"optbench: recording in {self.path}; the first step has "
                f"{100 * snapshot.coverage:.3g}% of {snapshot.elements:,} elements, "
                f"in {path.stat().st_size / 2**20:.1f} MiB",
                file=sys.stderr,
            )
        self.files.append(path)
