"""Adafactor. A vector is not factored, and its average of squares takes the place of `row_var`."""

import math
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from optbench import shard_sums
from optbench.adapters.adapter import Adapter, TorchAdapter
from optbench.block_sums import (
    BlockStep,
    BlockSums,
    Direction,
    Identities,
    Sums,
    summed,
    sums_of,
    weight_slot,
)
from optbench.peer.case import TORCH_MODES, Case, Groups, UnsupportedError
from optbench.sampling import BLOCK
from optbench.specs import Group
from optbench.whole_tensor import piece_length, sum_of_squares

# transformers has these in the place of an lr: the cap on a relative step, and its warm-up's slope.
RELATIVE_LR = {False: 1e-2, True: 1e-6}


def _renamed(own: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in own.items()}


class PyTorchAdapter(TorchAdapter):
    def settings(self, group: Group, param: Tensor) -> Group:
        eps1, eps2 = group["eps"]
        eps = (torch.finfo(param.dtype).eps if eps1 is None else eps1, eps2)
        return super().settings(group | {"eps": eps}, param)

    def own_state(self, param: Tensor) -> dict[str, Any]:
        return _renamed(super().own_state(param), {"variance": "row_var"})


def transformers_settings(group: Group) -> Group:
    """The settings that a group of transformers' Adafactor has under other names."""
    return {
        "form": "transformers",
        "lr": RELATIVE_LR[bool(group["warmup_init"])] if group["relative_step"] else group["lr"],
        "beta2_decay": group["decay_rate"],
        "d": group["clip_threshold"],
        "beta1": group["beta1"] or 0,
    }


class TransformersAdapter(Adapter):
    """It computes in fp32, and keeps its state so, whatever the weights' dtype."""

    def settings(self, group: Group, param: Tensor) -> Group:
        return super().settings(group | transformers_settings(group), param)

    def own_state(self, param: Tensor) -> dict[str, Any]:
        names = {"exp_avg_sq": "row_var", "exp_avg_sq_row": "row_var", "exp_avg_sq_col": "col_var"}
        return _renamed(super().own_state(param), names)


CLASSES = {
    ("torch", "Adafactor"): PyTorchAdapter,
    ("transformers", "Adafactor"): TransformersAdapter,
}


def _row_pieces(grad: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Whole rows of a stack of matrices, in double; with their range, and the matrix of each.
    All pieces but the last are a whole number of blocks."""
    rows = grad.reshape(-1, grad.shape[-1])
    unit = BLOCK // math.gcd(BLOCK, rows.shape[1])
    count = max(piece_length(grad) // rows.shape[1] // unit, 1) * unit
    for first in range(0, len(rows), count):
        piece = rows[first : first + count].double()
        numbers = torch.arange(first, first + len(piece), device=grad.device)
        yield slice(first, first + count), numbers // grad.shape[-2], piece


def _directions(
    grad: Tensor, state: dict[str, Tensor], step: BlockStep, cuts_rows: bool
) -> Iterator[Tensor]:
    """The gradient over the root of the new moments, a flat piece at a time."""
    settings, scale = step.settings, step.signed_scale
    least = 0 if settings["form"] == "transformers" else settings["eps"][0]
    if grad.dim() < 2:
        length = piece_length(grad)
        pieces = (values.reshape(-1).split(length) for values in (grad, state["row_var"]))
        for g, v in zip(*pieces, strict=True):
            yield g.double() * scale / v.double().sqrt().clamp(min=least)
        return
    rows = state["row_var"].double().reshape(-1, grad.shape[-2])
    columns = state["col_var"].double().reshape(-1, grad.shape[-1])
    # The rows and the columns have one mean, but for roundings. `check` allows for what those are.
    mean = (columns if cuts_rows else rows).mean(dim=1, keepdim=True).clamp(min=least)
    row_roots, column_roots = (rows / mean).sqrt().reshape(-1, 1), columns.sqrt()
    for part, matrices, g in _row_pieces(grad):
        yield (g * scale / (row_roots[part] * column_roots[matrices]).clamp(min=least)).reshape(-1)


class _KeptGradient:
    """The direction needs the gradient and the new moments, which over ranks only the optimizer can
    make. No known Adafactor changes the gradient, so it is not copied."""

    def __init__(self, grad: Tensor, step: BlockStep) -> None:
        self.grad, self.step, self.squares = grad, step, sum_of_squares(grad)

    def directions(self, state: dict[str, Tensor]) -> Iterator[Tensor] | None:
        grad, whole = self.grad, self.step.shape
        needed = {"row_var", "col_var"} if grad.dim() >= 2 else {"row_var"}
        cuts = [own != size for own, size in zip(grad.shape[-2:], whole[-2:], strict=False)]
        if not needed <= state.keys() or sum(cuts) == 2 or sum_of_squares(grad) != self.squares:
            return None
        return _directions(grad, state, self.step, cuts[0])


class ShardSums(shard_sums.ShardSums):
    def __init__(self, state: dict[str, Tensor], grad: Tensor, step: BlockStep) -> None:
        super().__init__(state)
        self.kept = _KeptGradient(grad, step)
        if grad.dim() < 2:
            return
        matrices = grad.numel() // grad.shape[-2] // grad.shape[-1]
        columns = grad.new_zeros(matrices, grad.shape[-1], dtype=torch.float64)
        rows = []
        for _, numbers, piece in _row_pieces(grad):
            squares = piece.square()
            rows.append(squares.sum(dim=1))
            columns.index_add_(0, numbers, squares)
        sums = {"row_norms": torch.cat(rows), "column_norms": columns.view(-1)}
        self.arrays = {key: values.sqrt().float().cpu() for key, values in sums.items()}

    def finish(self, state: dict[str, Tensor]) -> dict[str, float] | None:
        if (pieces := self.kept.directions(state)) is None:
            return None
        return {"weights": self.weights, "directions": float(sum(d @ d for d in pieces))}


class Blocks(BlockSums):
    def __init__(self, state: dict[str, Tensor], grad: Tensor | None, step: BlockStep) -> None:
        super().__init__(state, grad, step)
        self.kept = None if grad is None else _KeptGradient(grad, step)

    def identities(self, state: dict[str, Tensor], variants: list[str]) -> Identities:
        found: Identities = {}
        if self.settings["beta2_decay"] > 0 or self.kept is None:
            return found
        if state["param"].dim() < 2:
            w = self.t ** self.settings["beta2_decay"]
            added = self.settings["eps"][0] if self.settings["form"] == "transformers" else 0
            each = sums_of(self.weight.size.new_full((BLOCK,), added))
            found["row_var"] = self.averaged("row_var", 1 - w, self.square.plus(each).times(w))
        if (pieces := self.kept.directions(state)) is None:
            return found
        parts = [summed(lambda d: (d, d.abs()), piece) for piece in pieces]
        direction = Direction(*(torch.cat(column) for column in zip(*parts, strict=True)))
        if self.settings["beta1"] and "exp_avg" in state:
            found["exp_avg"] = (self.before.get("exp_avg", self.zero), direction)
            momentum: Sums = sums_of(state["exp_avg"])
            direction = Direction(momentum.signed, momentum.size)
        return found | {weight_slot(state): (self.weight, direction)}


def _torch(case: Case, groups: Groups) -> Any:
    return torch.optim.Adafactor(
        groups, **case.arguments({"maximize"}), **TORCH_MODES[case.subject]
    )


def _transformers(case: Case, groups: Groups) -> Any:
    settings = case.settings
    if settings["form"] != "transformers" or settings["maximize"]:
        raise UnsupportedError("it needs --adafactor-form transformers, and has no maximize")
    own_lr = RELATIVE_LR[settings["warmup_init"]]
    if settings["relative_step"] and any(group["lr"] != own_lr for group in case.groups):
        raise UnsupportedError(
            f"its relative step takes no lr, and equals a constant one of {own_lr}"
        )
    return import_module("transformers.optimization").Adafactor(
        groups,
        lr=None if settings["relative_step"] else settings["lr"],
        eps=tuple(settings["eps"]),
        clip_threshold=settings["d"],
        decay_rate=settings["beta2_decay"],
        beta1=settings["beta1"] or None,
        **{key: settings[key] for key in ("scale_parameter", "relative_step", "warmup_init")},
    )


SUBJECTS = {"torch": _torch, "torch-foreach": _torch, "transformers": _transformers}
