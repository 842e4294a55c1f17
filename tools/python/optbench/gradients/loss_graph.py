"""Reads from the autograd graph what a loss was multiplied by, and what it was computed in."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

MOST_NODES = 256
# A loss scale comes last, but for a few sums, means and divisions.
DEEPEST_FACTOR = 6


@dataclass
class LossFactors:
    """The constants that a scalar loss was multiplied by at its end, such as a loss scale."""

    each: list[float] = field(default_factory=list)
    may_hide_one: bool = True

    @property
    def largest(self) -> float | None:
        largest = max(self.each, default=1)
        return None if self.may_hide_one and largest <= 1 else largest


def _add_factor(node: Any, found: LossFactors) -> None:
    found.may_hide_one |= isinstance(node, torch.autograd.function.BackwardCFunction)
    is_constant = [after is None for after, _ in node.next_functions] + [True]
    if not type(node).__name__.startswith("MulBackward") or not any(is_constant[:2]):
        return
    saved = "self" if is_constant[0] else "other"
    # A tensor that a hook has packed away, as for offloading, may be unpacked only once.
    raw = getattr(node, f"_raw_saved_{saved}", None)
    if raw is not None and getattr(raw, "unpack_hook", True):
        found.may_hide_one = True
        return
    value = getattr(node, f"_saved_{saved}")
    if not isinstance(value, Tensor) or (type(value) is Tensor and value.numel() == 1):
        found.each.append(float(abs(value)))


def loss_factors(roots: Sequence[Any], seeds: Sequence[Any]) -> LossFactors:
    is_plain = len(roots) == len(seeds) == 1 and type(roots[0]) is type(seeds[0]) is Tensor
    if not is_plain or seeds[0].numel() != 1 or roots[0].grad_fn is None:
        return LossFactors()
    found, nodes = LossFactors([float(seeds[0].detach().abs())], False), [roots[0].grad_fn]
    try:
        for _ in range(DEEPEST_FACTOR):
            for node in nodes:
                _add_factor(node, found)
            nodes = [after for node in nodes for after, _ in node.next_functions if after]
            nodes = nodes[:MOST_NODES]
    except RuntimeError:  # The graph has been freed, which the pass itself will now report.
        return LossFactors()
    return found


def compute_dtype(roots: Sequence[Any]) -> torch.dtype | None:
    """A 16-bit dtype that values near the loss had, as under autocast."""
    nodes = [node for root in roots if (node := getattr(root, "grad_fn", None))]
    for node in nodes:
        for shown in getattr(node, "_input_metadata", ()):
            if shown.dtype in (torch.bfloat16, torch.float16):
                return shown.dtype
        if len(nodes) < MOST_NODES:
            nodes += [after for after, _ in node.next_functions if after and after not in nodes]
    return None
