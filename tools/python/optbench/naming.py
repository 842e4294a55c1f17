"""The names of a model's parameters."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# The wrappers of torch.compile and of activation checkpointing are no part of a name.
_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module)\.")
# A saved name may also have those of FSDP1, of Lightning's DeepSpeed strategy and of DDP.
_SAVED_WRAPPERS = re.compile(r"_fsdp_wrapped_module\.|^(module\.|_forward_module\.)+")


def unwrapped_name(saved: str) -> str:
    return _SAVED_WRAPPERS.sub("", _WRAPPERS.sub("", saved))


def named_parameters(model: Any) -> list[tuple[str, Tensor]]:
    if isinstance(model, Mapping):
        return list(model.items())
    if isinstance(model, list | tuple):
        return [
            (f"{number}.{name}", param)
            for number, part in enumerate(model)
            for name, param in named_parameters(part)
        ]
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module
    if not hasattr(model, "named_parameters"):
        raise TypeError("model must be a module, a list of them, or a dict of tensors")
    return [(_WRAPPERS.sub("", name), param) for name, param in model.named_parameters()]
