"""Records traces/torch-*: eight steps of each recipe in PyTorch, clipped and on a schedule."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

STEPS = 8
MAX_NORM = 0.5
SHAPES = {"fc.weight": (7, 9), "fc.bias": (7,)}
RECIPES = {
    "amsgrad": (torch.optim.AdamW, {"betas": (0.9, 0.5), "amsgrad": True}),
    "adam-maximize": (torch.optim.Adam, {"maximize": True, "fused": True}),
    "sgd-dampened": (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.25}),
    "sgd-nesterov": (torch.optim.SGD, {"momentum": 0.8, "nesterov": True, "fused": True}),
    "sgd-plain": (torch.optim.SGD, {"maximize": True}),
}
FIELDS = ["lr", "weight_decay", "maximize", "betas", "eps", "decoupled_weight_decay", "amsgrad"]
FIELDS += ["momentum", "dampening", "nesterov"]


def state(when, params, optimizer):
    tensors = {}
    for name, param in params.items():
        slots = {"param": param, **optimizer.state.get(param, {})}
        for slot, value in slots.items():
            if slot != "step" and value is not None:
                tensors[f"{when}/{slot}/{name}"] = value.detach().clone()
    return tensors


def record(folder, factory, settings):
    torch.manual_seed(0)
    params = {name: torch.nn.Parameter(torch.randn(shape) / 8) for name, shape in SHAPES.items()}
    optimizer = factory(params.values(), lr=0.05, weight_decay=0.1, **settings)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=STEPS, eta_min=0.005)
    counts = dict.fromkeys(params, 0)
    folder.mkdir(parents=True, exist_ok=True)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        tensors = state("before", params, optimizer)
        for name, param in params.items():
            # The bias misses a step, and the gradients shrink until they are not clipped.
            if (name, step) != ("fc.bias", 3):
                param.grad = torch.randn_like(param) / 2**step
                tensors[f"grad/{name}"] = param.grad.clone()
                counts[name] += 1
        norm = torch.nn.utils.clip_grad_norm_(params.values(), MAX_NORM)
        group = {key: value for key, value in optimizer.param_groups[0].items() if key in FIELDS}
        optimizer.step()
        schedule.step()
        metadata = {
            "optbench_trace": "1",
            "optimizer": "sgd" if factory is torch.optim.SGD else "adam",
            "step": str(step),
            "steps": json.dumps(counts),
            "groups": json.dumps([{**group, "params": list(params)}]),
            "grad_scale": repr(min(1.0, (MAX_NORM / (norm + 1e-6)).item())),
            "grad_norm": repr(norm.item()),
            "max_norm": repr(MAX_NORM),
            "producer": f"torch {torch.__version__}",
        }
        tensors.update(state("after", params, optimizer))
        save_file(tensors, folder / f"step-{step:06}.safetensors", metadata)


if __name__ == "__main__":
    for recipe, arguments in RECIPES.items():
        record(Path(sys.argv[1]) / f"torch-{recipe}", *arguments)
