"""The `settings` check of a driven optimizer. All of a test's subjects share one child process."""

import json

from harness import CommandTest
from test_subjects import PYTHON

FACTORIES = """
import torch
from torch.optim import AdamW

def changing(optimizer, **values):
    def change(*_):
        optimizer.param_groups[-1].update(values)
    return change

def forwards_all(groups, **settings):
    return AdamW(groups, **settings)

def takes_only_lr(groups, lr):
    return AdamW(groups, lr=lr)

def ignores_the_rest(groups, lr, **unused):
    return AdamW(groups, lr=lr)

def has_tensor_lr(groups, **settings):
    return AdamW([group | {"lr": torch.tensor(group["lr"])} for group in groups], **settings)

def regroups(groups, **settings):
    singles = [group | {"params": [param]} for group in groups for param in group["params"]]
    return AdamW(singles[::-1], **settings)

def reverses_betas(groups, betas, **settings):
    return AdamW(groups, betas=betas[::-1], **settings)

def overrides_eps(groups, **settings):
    return AdamW(groups, **settings | {"eps": 1e-8})

def merges_groups(groups, **settings):
    return AdamW([param for group in groups for param in group["params"]], **settings)

def drops_amsgrad(groups, amsgrad=False, **settings):
    return AdamW(groups, **settings)

class Lenient(AdamW):
    def __init__(self, params, lr, betas, weight_decay, epsilon=1e-8, **ignored):
        super().__init__(params, lr=lr, betas=betas, eps=epsilon, weight_decay=weight_decay)

def swallows_eps(groups, **settings):
    return Lenient(groups, **settings)

def looks_up_and_reverses(groups, **settings):
    return AdamW(groups, betas=settings.get("betas", (0.9, 0.999))[::-1])

def drops_its_own_decay(groups, lr, betas, eps, weight_decay):
    return AdamW(groups, lr=lr, betas=betas, eps=eps, weight_decay=0)

def step_spoils_eps(groups, **settings):
    optimizer = AdamW(groups, **settings)
    optimizer.register_step_post_hook(changing(optimizer, eps=1.0001e-6))
    return optimizer

def load_resets_lr(groups, **settings):
    optimizer = AdamW(groups, **settings)
    optimizer.register_load_state_dict_post_hook(changing(optimizer, lr=settings["lr"]))
    return optimizer

def load_loses_betas(groups, **settings):
    optimizer = AdamW(groups, **settings)
    optimizer.register_load_state_dict_post_hook(lambda o: o.param_groups[0].pop("betas"))
    return optimizer

def counts_in_bf16(groups, **settings):
    def narrow(optimizer, *_):
        for state in optimizer.state.values():
            state["step"].copy_(state["step"].bfloat16())
    optimizer = AdamW(groups, **settings)
    optimizer.register_step_post_hook(narrow)
    return optimizer
"""
SETTINGS = {
    "model": "llama:layers=1+hidden=4+ffn=4+heads=1+vocab=4",
    "steps": 4,
    "lr": 0.01,
    "lr_decay_style": "linear",
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
    "adam_eps": 1e-6,
}
HONEST = ("forwards_all", "takes_only_lr", "ignores_the_rest", "has_tensor_lr", "regroups")
BROKEN = {
    "reverses_betas": r"after construction.* betas \(0.95, 0.8\), not \(0.8, 0.95\)",
    "overrides_eps": "after construction.* eps 1e-08, not 1e-06",
    "swallows_eps": "after construction.* eps 1e-08, not 1e-06",
    "looks_up_and_reverses": r"after construction.* betas \(0.95, 0.8\)",
    "drops_its_own_decay": "a bare tensor has weight_decay 0, not 0.01",
    "merges_groups": "after construction.*norm.* weight_decay 0.01, not 0$",
    "step_spoils_eps": "after step 1.* eps 1.0001e-06, not 1e-06",
    "load_resets_lr": "after loading the checkpoint of step 2.* lr 0.01, not 0.0075",
    # Its next step raises KeyError, which must not hide the failure.
    "load_loses_betas": "after loading.* has no betas",
}


class Settings(CommandTest):
    def setUp(self):
        super().setUp()
        (self.folder / "mine.py").write_text(FACTORIES)

    def test_they_must_survive_construction_steps_and_loads(self):
        def subjects(*names):
            return [f"mine.py:{name}" for name in names]

        with_amsgrad = subjects("forwards_all", "ignores_the_rest", "drops_amsgrad")
        products = [
            {"subject": with_amsgrad, "amsgrad": True},
            {"subject": subjects(*HONEST, *BROKEN)},
        ]
        (self.folder / "s.json").write_text(json.dumps(SETTINGS | {"cases": products}))
        cases = self.report("s.json", *PYTHON, status=1)["cases"]
        self.assertEqual([case["status"] for case in cases[:3]], ["pass", "skip", "fail"])
        self.assertIn("amsgrad False, not True", json.dumps(cases[2]["checks"]))
        for name, case in zip((*HONEST, *BROKEN), cases[3:], strict=True):
            with self.subTest(name):
                status = "fail" if name in BROKEN else "pass"
                (check,) = (check for check in case["checks"] if check["name"] == "settings")
                self.assertEqual((case["status"], check["status"]), (status, status))
                self.assertRegex(check.get("reason", ""), BROKEN.get(name, "^$"))

    def test_the_schedules_suite_goes_past_step_256(self):
        flags = ("--filter", "*steps=522*", "--subject", "mine.py:counts_in_bf16,torch")
        stuck, honest = self.report("schedules", *flags, *PYTHON, status=1)["cases"]
        self.assertEqual((stuck["status"], honest["status"]), ("fail", "pass"))
        (step,) = (check for check in stuck["checks"] if check["name"] == "step")
        self.assertEqual(step["failure"]["step"], 258)
