"""Keeps what each backward pass of a recorded step adds to the gradient, at the probes."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from optbench import other_optimizers
from optbench.gradients import backward_calls
from optbench.gradients.loss_graph import LossFactors, compute_dtype, loss_factors, reaches_any
from optbench.gradients.probes import MOST_PROBES, length_of, probe
from optbench.gradients.source import Source
from optbench.placement import Place, is_capturing, is_dtensor, local, place_of
from optbench.specs import DTYPE_NAMES
from optbench.whole_tensor import sparse_terms

FEWEST_PROBES = 4
MOST_PASSES = 1024


@dataclass
class Account:
    """What reached one source since the last step."""

    source: Source
    rows: list[Tensor] = field(default_factory=list)  # one each time that its hook fired
    passes: list[int] = field(default_factory=list)  # the pass of each row, from 0
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    listings: int = 0  # the most times that a sparse gradient lists one element
    weight: Tensor | None = None  # as the first pass read it
    weight_dtype: torch.dtype = torch.float32
    # Just before the update: the optimizer's gradient, and the weight that it keeps.
    grad: Tensor | None = None
    kept: Tensor | None = None

    def entry(self) -> dict[str, Any]:
        source, dtypes = self.source, [self.source.dtype or self.dtype]
        # Autograd itself adds up what one pass gives a tensor, whatever the trainer sums in.
        if len(set(self.passes)) < len(self.passes):
            dtypes.append(self.dtype)
        entry = {
            "shape": self.shape,
            "passes": None if self.passes == list(range(len(self.rows))) else self.passes,
            "dtype": DTYPE_NAMES[max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)],
            "ranks": source.ranks,
            "copies": source.copies,
            "listings": self.listings or None,
            "weight_dtype": None if self.weight is None else DTYPE_NAMES[self.weight_dtype],
            "unseen": source.unseen,
        }
        return {key: value for key, value in entry.items() if value is not None}


def _copies_of(grad: Tensor) -> int:
    """The ranks among which a DTensor's value is the mean of theirs, and not their sum."""
    return math.prod(
        grad.device_mesh.size(axis)
        for axis, placement in enumerate(grad.placements)
        if placement.is_replicate() or getattr(placement, "reduce_op", "") == "avg"
    )


def _signed_parts(grad: Tensor) -> list[Tensor]:
    """A sparse gradient's listings of one element may cancel, and the bound needs their sizes."""
    if not grad.is_sparse or grad.is_complex():
        return [grad]
    values = grad._values()
    return [
        torch.sparse_coo_tensor(grad._indices(), part, grad.shape, check_invariants=False)
        for part in (values.clamp(min=0), values.clamp(max=0))
    ]


def _is_readable(param: Tensor, place: Place) -> bool:
    """False for a weight that is quantised, or that has been freed since the forward pass."""
    values = local(param)
    return (
        type(values) is Tensor
        and values.dtype in DTYPE_NAMES
        and values.numel() == length_of(place)
        and values.untyped_storage().size() > 0
    )


class Ledger:
    """The passes between two steps. Its hooks exist only while a recorded step is under way.

    budget:  about how many values it keeps. More passes or tensors get fewer probes each.
    guarded: wraps a function so that its failure cannot reach the job.
    """

    def __init__(self, budget: int, guarded: Callable[..., Any]) -> None:
        self.budget, self.guarded = budget, guarded
        self.accounts: dict[str, Account] = {}
        self.hooks: dict[int, Any] = {}  # by a leaf's id: its hook's handle
        self.factors: list[LossFactors] = []  # of each pass that reached a source
        self.coming: LossFactors | None = None  # of a pass that has reached none yet
        self.compute: torch.dtype | None = None
        # Each is a number of passes after which another optimizer stepped. A GAN clears those.
        self.handovers: list[int] = []
        # The passes that also reached another optimizer's tensors, and whether the coming one does.
        self.shared: list[int] = []
        self.is_coming_shared = False
        self.stale: set[int] = set()  # the ids of the weights that a pass read through an old cast
        self.steps_seen = other_optimizers.steps_so_far()
        self.unseen: str | None = None  # why the passes that it has are not all of the step's
        self.by_holder: dict[int, list[Account]] = {}

    @property
    def probes(self) -> int:
        """A power of two, so that the rows are seldom cut again."""
        rows = max(1, len(self.accounts)) * (len(self.factors) + 3)
        return min(MOST_PROBES, max(FEWEST_PROBES, 1 << (self.budget // rows).bit_length() >> 1))

    def give_up(self, why: str) -> None:
        self.release()
        self.unseen, self.accounts = self.unseen or why, {}

    def begin_pass(self, sources: list[Source], roots: Sequence[Any], seeds: Sequence[Any]) -> None:
        compiler = sys.modules.get("torch._dynamo.compiled_autograd")
        if is_capturing() or getattr(compiler, "compiled_autograd_enabled", False):
            return self.give_up("the backward pass is compiled or captured as a whole")
        if len(self.factors) == MOST_PASSES:
            return self.give_up(f"a step has more than {MOST_PASSES} backward passes")
        if (steps := other_optimizers.steps_so_far()) != self.steps_seen and self.factors:
            self.handovers.append(len(self.factors))
        self.steps_seen, self.coming = steps, loss_factors(roots, seeds)
        own = {id(tensor) for source in sources for tensor in (source.param, source.holder)}
        self.is_coming_shared = reaches_any(roots, other_optimizers.stepped_elsewhere(own))
        if not self.factors:
            self.compute = compute_dtype(roots)
        # The job's own hooks may change a gradient, so these are made anew, to come after them.
        self.release()
        for source in sources:
            account = self.accounts.setdefault(source.name, Account(source))
            param = source.param
            if param.requires_grad and param.is_leaf and id(param) not in self.hooks:
                hook = self.guarded(functools.partial(self._see, account, param))
                # PyTorch warns when a job saves a tensor whose hook lacks this mark.
                hook = torch.utils.hooks.unserializable_hook(hook)
                self.hooks[id(param)] = param.register_hook(hook)
        probes = self.probes
        for account in self.accounts.values():
            if account.rows and len(account.rows[0]) > probes:
                account.rows = [row[:probes].clone() for row in account.rows]
        return None

    def _see(self, account: Account, param: Tensor, grad: Tensor | None) -> None:
        if not backward_calls.is_accumulating():
            return
        source = account.source
        if getattr(param, "grad_added_to_main_grad", False):
            source.unseen = "a fused kernel accumulates them, and autograd gets a dummy"
        if source.unseen and source.place is not None:
            self._read_weight(account, param, source.place)
        if grad is None or source.unseen:
            return
        if self.coming is not None:
            self.shared += [len(self.factors)] * self.is_coming_shared
            self.factors.append(self.coming)
            self.coming = None
        place = source.place or place_of(grad)
        if is_dtensor(grad) and source.copies is None:
            source.copies = _copies_of(grad)
        if grad.is_sparse:
            account.listings += int(sparse_terms([grad])["terms"])
        if not account.rows:
            self._read_weight(account, param, place)
        for values in map(local, _signed_parts(grad)):
            if values.dtype not in DTYPE_NAMES or values.numel() != length_of(place):
                source.unseen = "autograd's gradient has another form than the parameter"
                return
            account.rows.append(probe(values, place, 0, self.probes))
            account.passes.append(len(self.factors) - 1)
            account.shape, account.dtype = place.shape, values.dtype

    def _read_weight(self, account: Account, param: Tensor, place: Place) -> None:
        """`place` is that of the parameter's gradient."""
        if account.weight is not None or param is account.source.holder:
            return
        own = account.source.place or place_of(param)
        if own.shape == place.shape and _is_readable(param, own):
            dtype = account.source.gathered_in or local(param).dtype
            account.weight = probe(local(param), own, math.nan, self.probes).to(dtype).float()
            account.weight_dtype, account.shape = dtype, place.shape

    def index_holders(self) -> None:
        """Call it once the sources' holders are known, and before `see_given`."""
        self.by_holder = {}
        for account in self.accounts.values():
            self.by_holder.setdefault(id(account.source.holder), []).append(account)

    def see_given(self, holder: Tensor, place: Place, grad: Tensor | None, weight: Tensor) -> None:
        """Takes this rank's part of what the optimizer has, just before the update."""
        accounts = self.by_holder.get(id(holder), [])
        # A master that the job keeps by hand is a source too, which no pass reaches.
        for account in [account for account in accounts if account.rows] or accounts:
            part: Any = ...
            own = place
            if account.source.part is not None:
                start, span = account.source.part
                part, own = slice(start, start + span[1] - span[0]), Place(account.shape, span=span)
            account.kept = probe(weight[part], own, math.nan, self.probes)
            account.grad = None if grad is None else probe(grad[part], own, math.nan, self.probes)

    def reached(self) -> list[Source]:
        return [account.source for account in self.accounts.values() if account.rows]

    def release(self) -> None:
        for handle in self.hooks.values():
            handle.remove()
        self.hooks = {}

    def contents(
        self, names: dict[int, str], clipped_by: dict[int, float], clamps: dict[int, float]
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The arrays and the metadata of its file. The arguments are by a holder's id."""
        arrays: dict[str, Tensor] = {}
        entries: dict[str, dict[str, Any]] = {}
        probes = self.probes
        for name, account in self.accounts.items():
            if not account.rows and account.kept is None and account.weight is None:
                continue
            entries[name], holder = account.entry(), id(account.source.holder)
            if account.kept is not None:
                entries[name] |= {"holder": names[holder], "clipped_by": clipped_by.get(holder, 1)}
            if holder in clamps:
                entries[name]["clamp"] = clamps[holder]
            if id(account.source.param) in self.stale:
                entries[name]["stale"] = True
            rows = [row[:probes] for row in account.rows]
            parts = {"grad": account.grad, "kept": account.kept, "read": account.weight}
            for kind, values in (parts | {"passes": torch.stack(rows) if rows else None}).items():
                if values is not None:
                    arrays[f"{kind}/{name}"] = values[..., :probes].cpu().contiguous()
        metadata = {
            "optbench_passes": "1",
            "loss_factors": [factors.largest for factors in self.factors],
            "handovers": self.handovers,
            "shared": self.shared,
            "tensors": entries,
        }
        return arrays, metadata | ({"unseen": self.unseen} if self.unseen else {})
