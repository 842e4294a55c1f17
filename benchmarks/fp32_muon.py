"""A subject for rule_peers.jsonc: torch.optim.Muon, with its iteration in PyTorch's fp32 matmul."""

import math
from typing import Any

import torch
from torch import Tensor


def orthogonalised(direction: Tensor, group: dict[str, Any]) -> Tensor:
    a, b, c = group["ns_coefficients"]
    is_tall = direction.size(0) > direction.size(1)
    x = direction / direction.norm().clamp(min=group["eps"])
    x = x.T if is_tall else x
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x


class Fp32Muon(torch.optim.Muon):  # type: ignore[misc]
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                with torch.no_grad():
                    self.update(param, group)

    def update(self, param: Tensor, group: dict[str, Any]) -> None:
        state = self.state[param]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(param)
        momentum = state["momentum_buffer"].lerp_(param.grad, 1 - group["momentum"])
        scale = math.sqrt(max(1, param.size(0) / param.size(1)))
        param.mul_(1 - group["lr"] * group["weight_decay"])
        param.add_(orthogonalised(momentum, group), alpha=-group["lr"] * scale)


def make(groups: list[dict[str, Any]], lr: float, weight_decay: float, momentum: float) -> Fp32Muon:
    return Fp32Muon(groups, lr, weight_decay, momentum, nesterov=False)
