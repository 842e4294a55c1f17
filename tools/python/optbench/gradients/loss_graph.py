"""Reads from the autograd graph what a loss was multiplied by, and what it was computed from."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor

NEAR_THE_LOSS = 256  # nodes
# A loss scale comes last, but for a few sums, means and divisions.
DEEPEST_FACTOR = 6


@dataclass
class LossFactors:
    """The constants that a scalar loss was multiplied by at its end, such as a loss scale."""

    each: list[float] = field(default_factory=list)
    # The largest of them; of a sum of losses, that of the term where it is least. It is None if a
    # factor may be hidden.
    largest: float | None = None


def _inputs_of(node: Any) -> list[Any]:
    return [after for after, _ in node.next_functions if after is not None]


def _own_factor(node: Any) -> float:
    """1 for a node that multiplies by no constant, and infinity for one that may hide a factor."""
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return math.inf
    if not type(node).__name__.startswith("MulBackward") or len(_inputs_of(node)) != 1:
        return 1
    saved = "self" if node.next_functions[0][0] is None else "other"
    # A tensor that a hook has packed away, as for offloading, may be unpacked only once.
    raw = getattr(node, f"_raw_saved_{saved}", None)
    if raw is not None and getattr(raw, "unpack_hook", True):
        return math.inf
    value = getattr(node, f"_saved_{saved}")
    is_constant = not isinstance(value, Tensor) or (type(value) is Tensor and value.numel() == 1)
    return float(abs(value)) if is_constant else 1


def _largest_factor(node: Any, depth: int, each: list[float]) -> float:
    each.append(own := _own_factor(node))
    inputs = _inputs_of(node) if depth < DEEPEST_FACTOR and len(each) < NEAR_THE_LOSS else []
    below = min((_largest_factor(after, depth + 1, each) for after in inputs), default=1)
    return own if below == math.inf and own > 1 else max(own, below)


def loss_factors(roots: Sequence[Any], seeds: Sequence[Any]) -> LossFactors:
    is_plain = len(roots) == len(seeds) == 1 and type(roots[0]) is type(seeds[0]) is Tensor
    if not is_plain or seeds[0].numel() != 1 or roots[0].grad_fn is None:
        return LossFactors()
    each = [float(seeds[0].detach().abs())]
    try:
        largest = max(each[0], _largest_factor(roots[0].grad_fn, 1, each))
    except RuntimeError:  # The graph has been freed, which the pass itself will now report.
        return LossFactors()
    return LossFactors(each, largest if math.isfinite(largest) else None)


def _nodes_of(roots: Sequence[Any]) -> Iterator[Any]:
    """Breadth first, from the roots."""
    nodes = [node for root in roots if (node := getattr(root, "grad_fn", None))]
    seen = set(nodes)
    for node in nodes:
        yield node
        fresh = [after for after in _inputs_of(node) if after not in seen]
        seen.update(fresh)
        nodes += fresh


def compute_dtype(roots: Sequence[Any]) -> torch.dtype | None:
    """A 16-bit dtype that values near the loss had, as under autocast."""
    for node in islice(_nodes_of(roots), NEAR_THE_LOSS):
        for shown in getattr(node, "_input_metadata", ()):
            if shown.dtype in (torch.bfloat16, torch.float16):
                return shown.dtype
    return None


def reaches_any(roots: Sequence[Any], ids: set[int]) -> bool:
    """Whether the pass gives a gradient to one of the tensors with these ids."""
    return bool(ids) and any(id(getattr(n, "variable", None)) in ids for n in _nodes_of(roots))


def stale_casts(roots: Sequence[Any], key: int, step: int) -> set[int]:
    """The ids of the weights that the pass read through a cast which was made before an earlier
    step. Autocast keeps its casts until its outermost block ends. Each caller has its own `key`."""
    casts = (n for n in islice(_nodes_of(roots), NEAR_THE_LOSS) if n.name() == "ToCopyBackward0")
    return {
        id(weight)
        for node in casts
        if (weight := getattr(node.next_functions[0][0], "variable", None)) is not None
        if node.metadata.setdefault(key, step) != step
    }
