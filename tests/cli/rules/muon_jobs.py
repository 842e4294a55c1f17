"""A small network under each package's real Muon, and faults to plant in PyTorch's."""

import functools
import os
import sys
import types

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import _muon

# DeepSpeed compiles its Muon, which takes longer than all of these jobs.
os.environ["TORCHDYNAMO_DISABLE"] = "1"
# Emerging-Optimizers imports its Triton kernels even where it cannot use them.
sys.modules["emerging_optimizers.triton_kernels"] = types.SimpleNamespace(HAS_TRITON_340=False)

WIDTH = 32
QUINTIC = [
    (4.0848, -6.8946, 2.927),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]


def network(dtype=torch.float32, width=WIDTH):
    torch.manual_seed(0)
    sizes = [(width, 3 * width), (3 * width, width), (width, width)]
    layers = [layer for size in sizes for layer in (nn.Linear(*size), nn.Tanh())]
    return nn.Sequential(*layers).to(dtype)


def split(model):
    params = list(model.parameters())
    return [p for p in params if p.ndim > 1], [p for p in params if p.ndim == 1]


def beside_adamw(kind, **settings):
    def make(model):
        matrices, vectors = split(model)
        usual = {"lr": 0.02, "weight_decay": 0.1}
        return [kind(matrices, **usual | settings), torch.optim.AdamW(vectors, lr=0.01)]

    return make


def with_own_adam(kind, **settings):
    def make(model):
        matrices, vectors = split(model)
        groups = [
            {"params": matrices, "use_muon": True, "weight_decay": 0.1},
            {"params": vectors, "use_muon": False, "lr": 0.01, "weight_decay": 0.1},
        ]
        return [kind(groups, **settings)]

    return make


def train(make, model=None, steps_run=4, plant=None, wrap=None, batch=64, shape=None, clip=None):
    model = model or network()
    dtype = next(model.parameters()).dtype
    shape = shape or (model[0].in_features,)
    if plant:
        plant()
    trained = wrap(model) if wrap else model
    optimizers = make(model)
    torch.manual_seed(1 + (dist.get_rank() if dist.is_initialized() else 0))
    for _ in range(steps_run):
        output = trained(torch.randn(batch, *shape, dtype=dtype))
        (output - torch.randn_like(output)).square().mean().backward()
        if clip:
            clip(list(model.parameters()))
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()


def replace(name, change):
    setattr(_muon, name, functools.partial(change, getattr(_muon, name)))


def _with_settings(**changes):
    replace("muon", lambda muon, *arrays, **settings: muon(*arrays, **settings | changes))


def _in_blocks(count, axis):
    def iterate(original, matrix, *settings):
        blocks = matrix.chunk(count, axis)
        return torch.cat([original(block.clone(), *settings) for block in blocks], axis)

    replace("_zeropower_via_newtonschulz", iterate)


def _with_qkv_split():
    def iterate(original, matrix, *settings):
        is_qkv = max(matrix.shape) == 3 * min(matrix.shape)
        axis = int(matrix.shape[1] > matrix.shape[0])
        blocks = matrix.chunk(3 if is_qkv else 1, axis)
        return torch.cat([original(block.clone(), *settings) for block in blocks], axis)

    replace("_zeropower_via_newtonschulz", iterate)


def _with_quintic_coefficients():
    def iterate(_, matrix, *settings):
        x = (matrix / matrix.norm()).bfloat16()
        for a, b, c in QUINTIC:
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x

    replace("_zeropower_via_newtonschulz", iterate)


# By the words that must name it.
FAULTS = {
    "each of 2 blocks of rows is orthogonalised on its own": lambda: _in_blocks(2, 0),
    "each of 4 blocks of columns": lambda: _in_blocks(4, 1),
    "a fused QKV weight is split": _with_qkv_split,
    "runs 4 iterations, not 5": lambda: _with_settings(ns_steps=4),
    "Nesterov momentum is not applied": lambda: _with_settings(nesterov=False),
    "is scaled by 0.2 sqrt(max(R, C))": lambda: _with_settings(adjust_lr_fn="match_rms_adamw"),
    "has the quintic coefficients": _with_quintic_coefficients,
    "weight decay is not applied": lambda: _with_settings(weight_decay=0),
}
FURTHER_FAULTS = {
    "Newton-Schulz never runs": lambda: replace(
        "_zeropower_via_newtonschulz", lambda _, matrix, *settings: matrix.clone()
    ),
    "the update is 1.3 times the declared one": lambda: replace(
        "_adjust_lr", lambda adjust, *settings: 1.3 * adjust(*settings)
    ),
    "only the decay reaches the weights": lambda: replace("_adjust_lr", lambda *settings: 0),
    "weight decay is about 0.5, not 0.1": lambda: _with_settings(weight_decay=0.5),
    "momentum is 0.9, not 0.95": lambda: _with_settings(momentum=0.9),
}
