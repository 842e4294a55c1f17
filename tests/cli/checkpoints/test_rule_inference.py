"""Which rule a saved optimizer is taken for. No honest one may fail, whatever its rule."""

import contextlib
import functools
import importlib.util
import subprocess
import sys
import warnings
from unittest import mock

import lion_pytorch
import muon
import optimi
import torch
import torch_optimizer
from harness import PROGRAM
from reader_harness import ReaderTest, live_state
from torch import nn

TORCH = {
    "Adadelta": "adadelta",
    "Adafactor": "adafactor",
    "Adagrad": "adagrad",
    "Adam": "adam",
    "AdamW": "adam",
    "Adamax": "adamax",
    "Muon": "muon",
    "NAdam": "nadam",
    "RAdam": "radam",
    "RMSprop": "rmsprop",
    "SGD": "sgd",
}


def stepped(make, dtype=torch.float32):
    """Gradients that grow and then vanish give look-alikes the ratios that Adam cannot have."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 10, bias=False), nn.Linear(10, 6, bias=False)).to(dtype)
    optimizer = make(model)
    getattr(optimizer, "train", lambda: None)()
    for scale in (1e-3, 1e-2, 1, 30, 1e-2, 1e-3, 1e-3, 1e-3):

        def closure(scale=scale):
            model.zero_grad()
            loss = model(torch.randn(8, 12, dtype=dtype)).square().mean() * scale
            loss.backward(create_graph="hessian" in type(optimizer).__name__.lower())
            return loss

        closure()
        optimizer.step(*[closure] * isinstance(optimizer, torch.optim.LBFGS))
    return model, optimizer


def classes_of(package):
    for name, kind in vars(package).items():
        if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer):
            yield name, kind


class Rules(ReaderTest):
    def saved(self, make, dtype=torch.float32):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.model, self.optimizer = stepped(make, dtype)
        path = self.folder / "saved.pt"
        torch.save({"model": self.model.state_dict(), "opt": self.optimizer.state_dict()}, path)
        return path

    maxDiff = None

    def taken_for(self, package):
        """The classes that are taken for a known rule with no reservation."""
        found, tried = {}, 0
        for name, kind in classes_of(package):
            # Some need a GPU, sparse gradients or another optimizer to wrap.
            with contextlib.suppress(
                TypeError, RuntimeError, ValueError, AttributeError, AssertionError
            ):
                path = None
                path = self.saved(lambda model, kind=kind: kind(list(model.parameters()), lr=1e-3))
            if path is None or not all(p.isfinite().all() for p in self.model.parameters()):
                continue
            tried += 1
            (group,) = self.read(path).index["groups"]
            if (rule := group["values"]["optimizer"]) != "unknown" and not group["foreign_keys"]:
                found[name] = rule
            command = [PROGRAM, "check", path, "--subject-python", self.python]
            done = subprocess.run(
                command, cwd=self.folder, capture_output=True, text=True, check=False
            )
            self.assertIn(done.returncode, (0, 3), f"{name}: {done.stdout}{done.stderr}")
        self.assertGreater(tried, 10)
        return found

    def test_torch_optim(self):
        self.assertEqual(self.taken_for(torch.optim), TORCH)

    def test_timm(self):
        # Its optimizers need nothing of the rest, which imports torchvision.
        package = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
        sys.modules.update({"timm": package, "timm.models": mock.Mock()})
        found = self.taken_for(importlib.import_module("timm.optim"))
        # It also exports PyTorch's. Its RAdam keeps Adam's moments, and has no key of its own.
        self.assertEqual(dict(found.items() - TORCH.items()), {"RAdamLegacy": "adam"})

    def test_torch_optimizer(self):
        self.assertEqual(self.taken_for(torch_optimizer), {"Lamb": "lamb", "SGDW": "sgd"})

    def test_settings_and_optional_moments(self):
        optim, partial = torch.optim, functools.partial
        for make, rule, settings in (
            (partial(optim.Adam, amsgrad=True), "adam", {"decoupled_weight_decay": False}),
            (partial(optim.AdamW, lr=torch.tensor(0.5), betas=(0.8, 0.9)), "adam", {"lr": 0.5}),
            (partial(optim.RMSprop, momentum=0.5, centered=True), "rmsprop", {"centered": True}),
            (partial(optim.SGD, momentum=0.5, nesterov=True), "sgd", {"nesterov": True}),
            (lion_pytorch.Lion, "lion", {"betas": [0.9, 0.99]}),
            (optim.Adafactor, "adafactor", {"form": "pytorch", "eps": [2**-23, 0.001]}),
        ):
            with self.subTest(make):
                path = self.saved(lambda model, make=make: make(model.named_parameters()))
                reading = self.read_whole(path)
                values = reading.index["groups"][0]["values"]
                self.assertEqual(values, values | settings | {"optimizer": rule})
                self.judged("check", path)
                if rule != "adafactor":
                    self.assert_holds(reading, live_state(self.model, self.optimizer))
        shapes = {array["key"]: array["shape"] for array in reading.tensors["0.weight"]["arrays"]}
        self.assertEqual((shapes["row_var"], shapes["col_var"]), ([10, 1], [1, 12]))

    def test_muon_beside_adam(self):
        def make(model):
            groups = [{"params": [model[n].weight], "use_muon": n == 0} for n in range(2)]
            return muon.SingleDeviceMuonWithAuxAdam(groups)

        self.assertEqual(self.read_whole(self.saved(make)).rules(), ["muon", "adam"])

    def test_kahan_compensation(self):
        path = self.saved(lambda m: optimi.AdamW(m.named_parameters(), 1e-3), torch.bfloat16)
        state, weight = self.read_whole(path).state()["0.weight"], self.model[0].weight
        total = weight.float() + self.optimizer.state[weight]["kahan_comp"]
        self.assertTrue(torch.equal(state["compensated_weight"], total))
        self.assertFalse(torch.equal(total, state["param"]))
        self.judged("check", path)
        path = self.saved(lambda model: optimi.AdamW(model.parameters(), 1e-3), torch.bfloat16)
        self.assertIn("kahan_comp", self.read_whole(path).state()["#0"])
        self.judged("check", path)
