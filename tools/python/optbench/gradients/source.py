"""A tensor of the model that backward passes reach."""

from dataclasses import dataclass

import torch
from torch import Tensor

from optbench.placement import Place


@dataclass
class Source:
    name: str  # the same on all ranks whose backward passes add up to one gradient
    param: Tensor  # the leaf that autograd accumulates into, and that the forward pass reads
    holder: Tensor | None  # what the optimizer updates for it on this rank, if anything
    place: Place | None = None  # of its gradients; None if they are whole, or DTensors
    # The ranks whose passes are summed. None for those that hold a replica of `holder`.
    ranks: tuple[int, ...] | None = None
    # How many of those ranks compute the same gradient, as tensor-parallel ranks do for a tensor
    # that is not split. With None, a DTensor says so itself, and `check` tells from the values.
    copies: int | None = None
    # The coarsest in which the passes are scaled and summed. None for that of the passes.
    dtype: torch.dtype | None = None
    # If `holder` is flat and holds other tensors too: where in it which span of this one starts.
    part: tuple[int, tuple[int, int]] | None = None
    # The dtype in which a trainer gathers the weight, if that is coarser than the weight's own.
    gathered_in: torch.dtype | None = None
    unseen: str | None = None  # why autograd's gradients do not make up the optimizer's
