"""The adapters for Apex and Transformer Engine, on stand-ins with their accessors.

The real packages need a GPU, so this says nothing of them.
"""

import optbench
import torch
from training import RecorderTest, network, train


class FusedAdam(torch.optim.Optimizer):
    __module__ = "transformer_engine.pytorch.optimizers.fused_adam"
    adam_w_mode = use_decoupled_grad = True
    name_to_dtype_map = {
        "exp_avg": torch.float16,
        "exp_avg_sq": torch.bfloat16,
        "master_param": torch.float32,
    }

    def __init__(self, params):
        super().__init__(
            params, {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
        )
        self.masters = {}

    def get_unscaled_state(self, param, name):
        values = self.state[param][name]
        return (
            values
            if name == "master_param"
            else values.float() * self.state[param].get(f"{name} scale", 1)
        )

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        t = group["step"] = group.get("step", 0) + 1
        for param in group["params"]:
            state, g = self.state[param], param.decoupled_grad
            m, v = (
                self.get_unscaled_state(param, n) if state else 0 for n in ("exp_avg", "exp_avg_sq")
            )
            m, v = 0.9 * m + 0.1 * g, 0.95 * v + 0.05 * g * g
            master = self.masters.setdefault(param, param.float())
            master -= 0.01 * (m / (1 - 0.9**t) / ((v / (1 - 0.95**t)).sqrt() + 1e-8) + 0.1 * master)
            bits, scale = master.view(torch.int32), m.abs().max() / 32752
            param.copy_((bits + 0x8000 >> 16).short().view(torch.bfloat16))
            state |= {
                "exp_avg": (m / scale).half(),
                "exp_avg scale": scale,
                "exp_avg_sq": v.bfloat16(),
                "master_param": bits.short(),
            }


def adamw_update(group, weight, grad, state):
    """Updates an fp32 weight in place, with PyTorch's own arithmetic."""
    state.setdefault("exp_avg", torch.zeros_like(weight))
    state.setdefault("exp_avg_sq", torch.zeros_like(weight))
    inner = torch.optim.AdamW([group | {"params": [weight]}])
    inner.state[weight] = state | {"step": torch.tensor(group["step"] - 1.0)}
    weight.grad = grad.float()
    inner.step()


class ScaledMasterAdam(FusedAdam):
    """Its first step makes an fp16 master from each parameter, under one scale."""

    master_weights, use_decoupled_grad = True, False
    name_to_dtype_map = dict.fromkeys(("exp_avg", "exp_avg_sq"), torch.float32) | {
        "master_param": torch.float16
    }

    def get_unscaled_state(self, param, name):
        return self.state[param][name].float() * self.state[param].get(f"{name} scale", 1)

    def store(self, param, master):
        scale = master.abs().max() / 32752
        self.state[param] |= {
            "master_param": (master * scale.reciprocal()).half(),
            "master_param scale": scale,
        }

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["step"] = group.get("step", 0) + 1
        for param in group["params"]:
            if not self.state[param]:
                self.store(param, param.float())
            master = self.get_unscaled_state(param, "master_param")
            adamw_update(group, master, param.grad, self.state[param])
            param.copy_(master)
            self.store(param, master)


def apex_adam(params, copies_back):
    class FusedAdam(torch.optim.Optimizer):
        __module__ = "apex.optimizers.fused_adam"
        adam_w_mode = True

        @torch.no_grad()
        def step(self):
            (group,), (masters,) = self.param_groups, self.param_groups_master
            group["step"] = group.get("step", 0) + 1
            for param, master in zip(group["params"], masters["params"], strict=True):
                if param.grad is None:
                    continue
                adamw_update(group, master, param.grad, self.state[param])
                param.copy_(master if copies_back else param)

    optimizer = FusedAdam(
        params, {"lr": 1e-5, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0}
    )
    masters = [param.detach().float() for param in optimizer.param_groups[0]["params"]]
    optimizer.param_groups_master = [{"params": masters}]
    return optimizer


class FusedSGD(torch.optim.Optimizer):
    __module__ = "apex.optimizers.fused_sgd"
    wd_after_momentum = False

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "momentum": 0.9, "dampening": 0, "weight_decay": 0.1})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            buffer = self.state[param].setdefault("momentum_buffer", torch.zeros_like(param))
            param.sub_(0.1 * buffer.mul_(0.9).add_(param.grad + 0.1 * param))


class StandIns(RecorderTest):
    def test_scaled_moments_remainders_and_decoupled_gradients(self):
        model = network(torch.bfloat16)
        optimizer = FusedAdam(model.parameters())
        recorder = optbench.record(optimizer, model, self.folder / "t", 3, max_elements=2048)
        for _ in range(3):
            for param in model.parameters():
                param.decoupled_grad = torch.randn(param.shape)
            optimizer.step()
        self.checked(recorder.folder, "--strict")

    def test_an_fp16_master_is_rounded_before_its_first_update(self):
        self.checked(self.recorded(ScaledMasterAdam, torch.bfloat16))

    def test_apexs_masters_are_beside_its_groups(self):
        self.checked(self.recorded(lambda params: apex_adam(params, True), torch.float16))
        stale = self.recorded(lambda params: apex_adam(params, False), torch.float16)
        self.assertIn("never copied to the parameter", self.failure(stale)["cause"])

    def test_a_tensor_that_misses_steps_takes_its_groups_count(self):
        model = network()
        optimizer = apex_adam(model.parameters(), True)
        optimizer.param_groups[0]["lr"] = 0.01
        recorder = self.record(optimizer, model)

        for is_trained in (False, True, False, False, True, True):
            model[0].weight.requires_grad = is_trained
            train(model, optimizer, 1)
        self.checked(recorder.folder)

    def test_fused_sgd(self):
        self.checked(self.recorded(FusedSGD))
        late = type("Late", (FusedSGD,), {"wd_after_momentum": True})
        self.assertIn("wd_after_momentum", self.checked(self.recorded(late), status=3)["reason"])
