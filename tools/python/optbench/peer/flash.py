"""flashoptim's Adam as a subject, and how its state is declared. Its kernels are for CUDA."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from optbench.adapters.adapter import Declaration
from optbench.adapters.described import describe
from optbench.codebooks import codebook
from optbench.peer.case import Case, Groups, UnsupportedError

BLOCK = 32
# A block's scale is fp16. That is within 2^-11 of the scale, or of this if the scale is less.
LEAST_NORMAL_SCALE = 2**-14


def _codebooks() -> dict[str, Declaration]:
    """The first moment is an int8 under a softsign, and the second's root is a uint8.

    Each resolution is twice the error of the scale, which a square doubles. The other half covers
    that a code is the nearest before the softsign or the square is undone, and not after.
    """
    signed = torch.arange(-127, 128, dtype=torch.float64) / 127
    roots = torch.arange(256, dtype=torch.float64) / 255
    return {
        "exp_avg": codebook(
            signed / (2 - signed.abs()), BLOCK, least_scale=LEAST_NORMAL_SCALE, resolution=2**-10
        ),
        "exp_avg_sq": codebook(
            roots.square(), BLOCK, least_scale=LEAST_NORMAL_SCALE**2, resolution=2**-9
        ),
    }


def _moment(slot: str) -> Callable[[Any, Tensor], Tensor]:
    return lambda optimizer, param: optimizer.state[param][slot].materialize()


def _master(optimizer: Any, param: Tensor) -> Tensor | None:
    errors = optimizer.state[param].get("error_bits")
    if errors is None:
        return None
    return import_module("flashoptim").reconstruct_fp32_param(param.detach(), errors)


def make(case: Case, groups: Groups) -> Any:
    """With `--main-params-dtype kahan` it keeps its 32-bit master, which like Kahan's is the bf16
    weight and 16 bits of its rounding error. Unquantised moments have the weight's dtype."""
    if case.device != "cuda":
        raise UnsupportedError("it runs on a GPU")
    if case.memory_format != "contiguous":
        raise UnsupportedError("it takes only contiguous weights")
    module = import_module("flashoptim")
    arguments = case.arguments({"decoupled_weight_decay"})
    decoupled = arguments.pop("decoupled_weight_decay", True)
    kind = module.FlashAdamW if decoupled else module.FlashAdam
    quantises = case.first_trained.dtype_of("exp_avg") == "codebook"
    has_master = case.first_trained.dtype_of("master") == "kahan"
    describe(
        kind,
        state={"master": _master} | {slot: _moment(slot) for slot in ("exp_avg", "exp_avg_sq")},
        settings={"decoupled_weight_decay": decoupled},
        storage=(_codebooks() if quantises else {})
        | ({"master": {"dtype": "kahan"}} if has_master else {}),
    )
    return kind(
        groups, **arguments, quantize=quantises, master_weight_bits=32 if has_master else None
    )
