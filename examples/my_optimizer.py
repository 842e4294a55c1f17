"""An optimizer for `optbench run schedules --subject examples/my_optimizer.py:make`."""

from collections.abc import Callable, Iterable
from typing import Any

import optbench
import torch


class MyAdamW(torch.optim.Optimizer):  # type: ignore[misc]
    def step(self, closure: Callable[[], float] | None = None) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    with torch.no_grad():
                        self.update(weight, weight.grad, group)

    def update(self, weight: torch.Tensor, grad: torch.Tensor, group: dict[str, Any]) -> None:
        if weight.dtype != torch.float32:
            raise NotImplementedError("it updates only fp32 weights")
        beta1, beta2 = group["betas"]
        state = self.state[weight]
        if not state:
            state.update(step=0, m=torch.zeros_like(weight), v=torch.zeros_like(weight))
        state["step"] += 1
        state["m"].lerp_(grad, 1 - beta1)
        state["v"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        root = (state["v"] / (1 - beta2 ** state["step"])).sqrt() + group["eps"]
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.addcdiv_(state["m"], root, value=-group["lr"] / (1 - beta1 ** state["step"]))


optbench.describe(MyAdamW, optimizer="adam", state={"exp_avg": "m", "exp_avg_sq": "v"})


def make(
    groups: Iterable[dict[str, Any]],
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> MyAdamW:
    return MyAdamW(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
