"""Which steps to record."""

import copy
import functools
import operator
import re
from collections.abc import Callable, Iterable

Steps = int | str | Iterable[int] | Callable[[int], bool]

# With the default choice of steps, only this many get the full sample; later ones get a small one.
FULLY_SAMPLED = 3
# A job may call state_dict() at every step, only to read its lr. So after this many recorded saves,
# another is recorded only if at least RARE_SAVES steps have passed since the last call.
MOST_FREQUENT_SAVES = 100
RARE_SAVES = 50
# The step after a save shows whether saving changes the state. A few such steps are enough.
SAVES_FOLLOWED = 8
# After a zero gradient the next step is recorded too: only many in a row show a stalled job.
ZERO_STEPS_FOLLOWED = 16


@functools.cache
def _default_steps() -> frozenset[int]:
    """Each step is at most a tenth later than the one before. They come in adjacent pairs, because
    only a pair shows what happens between two steps."""
    steps = {*range(1, 21), 300, 301, 3000, 3001}
    last = 20
    while last < 1 << 40:
        last += last // 10 + 1
        steps |= {last - 1, last}
    return frozenset(steps)


def _ranges_in(text: str) -> list[range]:
    ranges = []
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", item)
        if match is None:
            raise ValueError(f"steps: {item!r} is not a step or a range; write them as '1-3,300'")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return ranges


def _chooser(steps: Steps | None) -> Callable[[int], bool]:
    if steps is None:
        return _default_steps().__contains__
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


class StepChoice:
    """Chooses the steps to record. If the job has one rank, a save, load or zero
    gradient adds the next step. Several ranks must record the same steps, yet often only one of
    them saves, so they add none."""

    def __init__(self, steps: Steps | None) -> None:
        self.is_listed = _chooser(steps)
        self.is_default = steps is None
        self.adds_steps = self.is_default
        self.added = 0  # the step after the last save, load or zero gradient
        self.zero_steps = 0  # recorded steps in a row whose gradient was zero
        self.saves = 0
        self.last_save = -RARE_SAVES

    def fresh(self) -> "StepChoice":
        """A copy for another optimizer. The steps may have been an iterator, which is used up."""
        return copy.copy(self)

    def includes(self, step: int) -> bool:
        return (self.adds_steps and step == self.added) or bool(self.is_listed(step))

    def has_small_sample(self, step: int) -> bool:
        return self.is_default and step > FULLY_SAMPLED

    def note_load(self, ended: int) -> None:
        self.added = ended + 1

    def note_gradient(self, step: int, is_zero: bool) -> None:
        self.zero_steps = self.zero_steps + 1 if is_zero else 0
        if 0 < self.zero_steps < ZERO_STEPS_FOLLOWED:
            self.added = step + 1

    def takes_save(self, ended: int) -> bool:
        """Whether to record a save that comes after `ended` steps."""
        distance, self.last_save = ended - self.last_save, ended
        if distance == 0 or (distance < RARE_SAVES and self.saves >= MOST_FREQUENT_SAVES):
            return False
        self.saves += 1
        if self.saves <= SAVES_FOLLOWED:
            self.added = ended + 1
        return True
