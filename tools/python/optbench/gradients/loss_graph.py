"""Reads from the autograd graph what a loss was multiplied by, and what it was computed in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

MOST_NODES = 256
# Operations that hand a gradient on at its own size.
_TRANSPARENT = ("AddBackward", "SubBackward", "ToCopyBackward", "CloneBackward", "ViewBackward")


@dataclass
class LossFactors:
    """The constants that a scalar loss was multiplied by at its end, such as a loss scale."""

    each: list[float] = field(default_factory=list)
    # The largest product of them over the loss's terms. None if a factor may be hidden.
    product: float | None = None


def _factor_of(node: Any) -> float | None:
    name = type(node).__name__
    if name.startswith(_TRANSPARENT):
        return 1.0
    inputs = [after for after, _ in node.next_functions if after is not None]
    if not name.startswith(("MulBackward", "DivBackward")) or len(inputs) != 1:
        return None
    is_first = node.next_functions[0][0] is not None
    saved = "other" if is_first else "self"
    # A tensor that a hook has packed away, as for offloading, may be unpacked only once.
    is_packed = getattr(getattr(node, f"_raw_saved_{saved}", None), "unpack_hook", None)
    if is_packed or (name.startswith("Div") and not is_first):
        return None
    value = getattr(node, f"_saved_{saved}")
    if isinstance(value, Tensor) and (type(value) is not Tensor or value.numel() != 1):
        return None
    size = float(abs(value))
    return size if name.startswith("Mul") else 1 / size if size else math.inf


def loss_factors(roots: Sequence[Any], seeds: Sequence[Any]) -> LossFactors:
    is_plain = len(roots) == len(seeds) == 1 and type(roots[0]) is type(seeds[0]) is Tensor
    if not is_plain or seeds[0].numel() != 1 or roots[0].grad_fn is None:
        return LossFactors()
    found = LossFactors([float(seeds[0].detach().abs())])
    paths, products = [(roots[0].grad_fn, found.each[0])], []
    for number, (node, product) in enumerate(paths):
        if number == MOST_NODES or isinstance(node, torch.autograd.function.BackwardCFunction):
            return found
        try:
            factor = _factor_of(node)
        except RuntimeError:  # The graph has been freed, which the pass itself will now report.
            return found
        if factor is None:
            products.append(product)
            continue
        found.each.append(factor)
        paths += [(after, product * factor) for after, _ in node.next_functions if after]
    found.product = max(products, default=None)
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
