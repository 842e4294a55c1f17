"""Which steps to record."""

import operator
import re
from collections.abc import Callable, Iterable

Steps = int | str | Iterable[int] | Callable[[int], bool]


def _ranges_in(text: str) -> list[range]:
    ranges = []
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", item)
        if match is None:
            raise ValueError(f"steps: {item!r} is not a step or a range; write them as '1-3,300'")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return ranges


def chooser(steps: Steps) -> Callable[[int], bool]:
    if callable(steps):
        return steps
    if isinstance(steps, int):
        steps = range(1, steps + 1)
    if isinstance(steps, str):
        parts: list[range | frozenset[int]] = [*_ranges_in(steps)]
    else:
        parts = [steps if isinstance(steps, range) else frozenset(map(operator.index, steps))]
    for part in parts:
        ends = (part[0], part[-1]) if isinstance(part, range) and part else part
        if max(ends, default=0) < 1:
            raise ValueError(f"steps count from 1, and {part!r} has none")
    return lambda step: any(step in part for part in parts)
