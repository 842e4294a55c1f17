"""Adafactor and LAMB as a user might write them, for whole tensors and for FSDP2's shards."""

import math

import optbench
import torch
import torch.distributed as dist
from optbench.placement import is_dtensor, local
from torch.distributed.fsdp import fully_shard

ADAFACTOR = {"lr": 0.9, "beta2_decay": -0.8, "eps": (1e-7, 1e-3), "d": 1.0, "weight_decay": 0.05}
LAMB = {"lr": 1e-2, "betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 0.5, "max_grad_norm": 0}


def square_network():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(72, 72), torch.nn.Tanh(), torch.nn.Linear(72, 4)]
    return torch.nn.Sequential(*layers)


def job(make_optimizer, folder, limit=None, steps=3, dtype=torch.float32):
    """Its gradients grow, so that Adafactor has an update to clip."""
    model = square_network().to(dtype)
    if dist.is_initialized():
        fully_shard(model)
    optimizer = make_optimizer(model.parameters())
    optbench.record(optimizer, model, folder, range(1, steps + 1), max_elements=limit)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        (model(torch.randn(16, 72).to(dtype)).float().square().mean() * step**2).backward()
        optimizer.step()


class Written(torch.optim.Optimizer):
    """It follows its rule, unless `mistake` says otherwise."""

    def __init__(self, params, settings, mistake):
        super().__init__(params, settings)
        self.mistake = mistake

    def mean(self, values, param, kind, **over):
        """Over the ranks too, whose shards are equal, unless the mistake is in this kind of sum."""
        mean = values.mean(**over)
        if is_dtensor(param) and self.mistake not in (f"shard's {kind}", "shard's sums"):
            dist.all_reduce(mean)
            mean /= dist.get_world_size()
        return mean

    def rms(self, values, param):
        return float(self.mean(values.square(), param, "norms").sqrt())

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for param in group["params"]:
            state = self.state[param]
            state["step"] = state.get("step", 0) + 1
            change = self.change(param, state, group)
            if self.mistake == "one stale weight" and change.numel() > 3000:
                change.view(-1)[1100] = 0
            local(param).sub_(change)


class WrittenAdafactor(Written):
    def __init__(self, params, mistake=None):
        super().__init__(params, ADAFACTOR, mistake)

    def variance(self, param, state, group):
        squares, w = local(param.grad).square(), state["step"] ** group["beta2_decay"]
        if param.dim() < 2:
            state["row_var"] = (1 - w) * state.get("row_var", 0) + w * squares
            return state["row_var"]
        rows = squares.mean(dim=1, keepdim=True)
        columns = self.mean(squares, param, "factors", dim=0, keepdim=True)
        if self.mistake == "swap" and rows.numel() == columns.numel():
            rows, columns = columns.T, rows.T
        if self.mistake == "one wrong row" and len(rows) > 15:
            rows[15] *= 1.01
        state["row_var"] = (1 - w) * state.get("row_var", 0) + w * rows
        state["col_var"] = (1 - w) * state.get("col_var", 0) + w * columns
        mean = self.mean(state["row_var"], param, "factors").clamp(min=group["eps"][0])
        return state["row_var"] * state["col_var"] / mean

    def change(self, param, state, group):
        weight, (eps1, eps2), lr = local(param), group["eps"], group["lr"]
        update = local(param.grad) / self.variance(param, state, group).sqrt().clamp(min=eps1)
        clip = 1 if self.mistake == "no clipping" else max(1, self.rms(update, param))
        alpha = lr if self.mistake == "no relative step" else min(lr, 1 / math.sqrt(state["step"]))
        alpha *= 1 if self.mistake == "no scale" else max(eps2, self.rms(weight, param))
        rate = {"no decay": 0, "decay by alpha": alpha}.get(self.mistake, lr)
        return alpha / clip * update + rate * group["weight_decay"] * weight


class WrittenLamb(Written):
    def __init__(self, params, mistake=None):
        super().__init__(params, LAMB, mistake)

    def change(self, param, state, group):
        weight, grad, t = local(param), local(param.grad), state["step"]
        beta1, beta2 = (0.9, 0.95) if self.mistake == "beta2" else group["betas"]
        m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * grad
        v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * grad * grad
        direction = m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + group["eps"])
        update = direction + (0 if self.mistake == "no decay" else group["weight_decay"]) * weight
        measured = direction if self.mistake == "norm without decay" else update
        ratio = self.rms(weight, param) / self.rms(measured, param)
        return group["lr"] * {"no ratio": 1, "inverse": 1 / ratio}.get(self.mistake, ratio) * update


optbench.describe(WrittenAdafactor, optimizer="adafactor")
optbench.describe(WrittenLamb, optimizer="lamb")
