"""The adapters for Transformer Engine and Megatron, on stand-ins with those classes' accessors.

The real packages need a GPU, so this says nothing of them.
"""

import optbench
import torch
from training import RecorderTest, loss_of, network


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


class MegatronOptimizer:
    __module__ = "megatron.core.optimizer.optimizer"

    def __init__(self, model, copies_back):
        self.params, self.copies_back = list(model.parameters()), copies_back
        for param in self.params:
            param.main_param = param.detach().float()
        self.optimizer = torch.optim.AdamW([param.main_param for param in self.params])

    def step(self):
        for param in self.params:
            param.main_param.grad, param.grad = param.grad.float(), None
        norm = torch.nn.utils.clip_grad_norm_([param.main_param for param in self.params], 0.05)
        if not norm.isfinite():
            return False, None, None
        self.optimizer.step()
        for param in self.params if self.copies_back else ():
            param.data.copy_(param.main_param)
        return True, norm, 0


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

    def test_a_wrapper_with_masters_and_skips(self):
        for copies_back in (True, False):
            model = network(torch.bfloat16)
            optimizer = MegatronOptimizer(model, copies_back)
            recorder = self.record(optimizer, [model])
            for factor in (1, torch.inf, 1):
                (loss_of(model) * factor).backward()
                optimizer.step()
            case = self.checked(recorder.folder, status=int(not copies_back))
            self.assertEqual(case["metrics"]["skipped_steps"], 1)
        self.assertIn("never copied to the parameter", case["reason"])
