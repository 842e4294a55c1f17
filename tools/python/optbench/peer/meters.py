"""The time and the memory of a step, on the host or a GPU."""

import contextlib
import ctypes
import functools
import gc
import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

HEAD_START_COPY_BYTES = 2**28


class HeadStart:
    """Keeps a GPU busy with copies while the host queues a step, as `Roofline::delay_device` does
    for the library. So both find the caches and the clocks in the same state."""

    def __init__(self) -> None:
        self.source, self.target = torch.randint(
            256, (2, HEAD_START_COPY_BYTES), dtype=torch.uint8, device="cuda"
        )
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The first round loads the kernel. In each, the first copy hides the launch of the second.
        for _ in range(2):
            for event in (start, end):
                self.target.copy_(self.source)
                event.record()
            end.synchronize()
        self.copy_seconds = start.elapsed_time(end) / 1e3

    def queue(self, seconds: float) -> None:
        for _ in range(math.ceil(seconds / self.copy_seconds)):
            self.target.copy_(self.source)


@functools.cache
def _head_start() -> HeadStart:
    return HeadStart()


class Stopwatch:
    """It starts when it is made."""

    def __init__(self, device: str, head_start_seconds: float) -> None:
        self.on_gpu = device == "cuda"
        if self.on_gpu:
            _head_start().queue(head_start_seconds)
        self.marks: list[tuple[str, Any]] = []
        self.lap("")

    def lap(self, phase: str) -> None:
        """Ends a phase."""
        if self.on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self.marks.append((phase, event))
        else:
            self.marks.append((phase, time.perf_counter()))

    def result(self) -> dict[str, Any]:
        if self.on_gpu:
            torch.cuda.synchronize()
        phases: dict[str, float] = {}
        for (_, start), (phase, end) in zip(self.marks, self.marks[1:], strict=False):
            seconds = start.elapsed_time(end) / 1e3 if self.on_gpu else end - start
            phases[phase] = phases.get(phase, 0) + seconds
        return {"seconds": sum(phases.values()), "phases": phases}


def _status_bytes(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next((1024 * int(line.split()[1]) for line in lines if line.startswith(key)), 0)


def _release_free_memory() -> None:
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class MemoryGauge:
    """It counts from when it is made."""

    def __init__(self, device: str) -> None:
        self.on_gpu = device == "cuda"
        if self.on_gpu:
            _head_start()  # Its buffers are not the subject's.
        _release_free_memory()
        self.start = torch.cuda.memory_allocated() if self.on_gpu else _status_bytes("VmRSS:")
        self.is_reset = False

    def reset_peak(self) -> None:
        _release_free_memory()
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
            self.is_reset = True
            return
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
            self.is_reset = True

    def peak(self) -> int:
        """0 if the system does not tell."""
        highest = torch.cuda.max_memory_allocated() if self.on_gpu else _status_bytes("VmHWM:")
        return max(int(highest - self.start), 1) if self.is_reset and highest else 0


def bytes_held(tensors: Iterable[Tensor]) -> int:
    """Each storage once. A subclass, such as an 8-bit state, counts as what it wraps."""
    storages = {}
    waiting = list(tensors)
    while waiting:
        tensor = waiting.pop()
        if hasattr(tensor, "__tensor_flatten__"):
            waiting += [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        else:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    return sum(storages.values())
