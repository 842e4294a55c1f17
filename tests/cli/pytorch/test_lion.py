"""Lion, recorded and driven: the lion-pytorch package, and mistakes beside their honest twin."""

import functools

import lion_pytorch
import lion_pytorch.cautious_lion
import lion_pytorch.foreach
import optbench
import torch
from test_subjects import PYTHON
from training import RecorderTest, network, train

SETTINGS = {"lr": 1e-2, "betas": (0.9, 0.99), "weight_decay": 0.5}


class Written(torch.optim.Optimizer):
    """Lion, unless `mistake` says otherwise."""

    def __init__(self, params, mistake=None):
        super().__init__(params, SETTINGS)
        self.mistake = mistake

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        lr, (beta1, beta2), decay = group["lr"], group["betas"], group["weight_decay"]
        beta1, beta2 = {"swap": (beta2, beta1), "beta1": (0.95, beta2), "beta2": (beta1, 0.98)}.get(
            self.mistake, (beta1, beta2)
        )
        for param in group["params"]:
            if self.mistake == "l2":
                param.grad += decay * param
            old = self.state[param].get("m", torch.zeros_like(param))
            new = self.state[param]["m"] = old.lerp(param.grad, 1 - beta2)
            blend = (new if self.mistake == "order" else old).lerp(param.grad, 1 - beta1)
            sign = {"zero": torch.where(blend > 0, 1.0, -1.0), "no sign": blend}.get(
                self.mistake, blend.sign()
            )
            if self.mistake == "one sign" and sign.numel() > 3000:
                sign.view(-1)[1500] *= -1
            shrink = {"no decay": 0, "l2": 0, "no lr": decay}.get(self.mistake, lr * decay)
            param.sub_(lr * sign + shrink * param)


optbench.describe(Written, optimizer="lion", state={"exp_avg": "m"})


class Recorded(RecorderTest):
    def recorded_with_a_dead_row(self, mistake, **options):
        model = network()
        optimizer = Written(model.parameters(), mistake)
        recorder = self.record(optimizer, model, **options)
        model[0].weight.register_hook(lambda grad: grad.index_fill(0, torch.tensor(0), 0))
        train(model, optimizer)
        return recorder.folder

    def test_the_package_passes_whole_and_sampled(self):
        for kind in (lion_pytorch.Lion, lion_pytorch.foreach.Lion):
            for dtype in (torch.float32, torch.bfloat16):
                for limit in (None, 2048):
                    with self.subTest(kind=kind, dtype=dtype, limit=limit):
                        make = functools.partial(kind, **SETTINGS)
                        case = self.checked(self.recorded(make, dtype, max_elements=limit))
                        self.assertEqual(case["checks"]["step"]["status"], "pass")
        case = self.checked(self.recorded(functools.partial(lion_pytorch.Lion, **SETTINGS)))
        self.assertIn("lion-pytorch's formula", case["formula"])

    def test_a_decay_relative_to_the_first_lr_is_followed(self):
        self.checked(
            self.recorded(
                functools.partial(
                    lion_pytorch.Lion, lr=1e-2, weight_decay=1e-3, decoupled_weight_decay=True
                )
            )
        )

    def test_a_cautious_lion_is_not_taken_for_lion(self):
        case = self.checked(self.recorded(lion_pytorch.cautious_lion.Lion), status=3)
        self.assertIn("cautious", case["reason"])

    def test_a_lion_with_another_decay_is_not_taken_for_lion(self):
        class Coupled(Written):
            pass

        optbench.describe(
            Coupled,
            optimizer="lion",
            state={"exp_avg": "m"},
            settings={"decoupled_weight_decay": False},
        )
        with self.assertRaisesRegex(ValueError, "no lion with decoupled_weight_decay=False"):
            self.recorded(Coupled)

    def test_each_mistake_is_named_and_their_twin_passes(self):
        self.checked(self.recorded_with_a_dead_row(None))
        for mistake, words in {
            "zero": "the sign of zero is taken as -1",
            "order": "the moment is updated before the sign is taken",
            "swap": "beta1 and beta2 are swapped",
            "beta1": "beta1 is 0.95, not 0.9",
            "beta2": "beta2 is 0.98, not 0.99",
            "no sign": "not its sign",
            "no decay": "weight decay is not applied",
            "l2": "decay is added to the gradient",
            "no lr": "--variant unscaled-decay",
        }.items():
            with self.subTest(mistake):
                self.assertIn(words, self.failure(self.recorded_with_a_dead_row(mistake))["cause"])

    def test_one_wrong_sign_outside_the_sample_is_found(self):
        self.checked(self.recorded_with_a_dead_row(None, max_elements=2048, steps=[2]))
        folder = self.recorded_with_a_dead_row("one sign", max_elements=2048, steps=[2])
        self.assertIn("elements 1280 to 1535", self.failure(folder)["cause"])

    def cancelling_run(self, max_elements):
        """At step 2, each gradient all but cancels the moment, so roundings decide every sign."""
        weight = torch.nn.Parameter(torch.linspace(-1, 1, 8192))
        optimizer = lion_pytorch.Lion([weight], **SETTINGS)
        recorder = self.record(optimizer, {"weight": weight}, max_elements=max_elements)
        weight.grad = torch.randn(8192, generator=torch.Generator().manual_seed(0))
        optimizer.step()
        moment = optimizer.state[weight]["exp_avg"].double()
        weight.grad = (-9 * moment).float()
        exact = (0.9 * moment + (1 - 0.9) * weight.grad.double()).sign()
        decayed = weight.detach() * (1 - 1e-2 * 0.5)
        optimizer.step()
        taken = ((decayed - weight.detach()) / 1e-2).round()
        self.assertGreater(int((taken != exact).sum()), 1000)
        return recorder.folder

    def test_signs_that_rounding_decides_pass(self):
        for limit in (None, 2048):
            self.checked(self.cancelling_run(limit))

    def test_its_gradients_can_be_replayed(self):
        folder = self.recorded(
            functools.partial(lion_pytorch.Lion, **SETTINGS | {"betas": (0.8, 0.9)})
        )
        (case,) = self.report("--grads", folder, "--moment-dtype", "fp32")["cases"]
        self.assertEqual((case["config"]["optimizer"], case["config"]["lion_beta1"]), ("lion", 0.8))


FACTORIES = """
import lion_pytorch, torch

def lion(groups, **settings):
    return lion_pytorch.Lion(groups, **settings)

class FixedEps(torch.optim.Optimizer):
    def step(self):
        for group in self.param_groups:
            inner = torch.optim.AdamW([dict(group)])
            inner.state = self.state
            inner.step()

def adam_with_no_eps(groups, lr, betas):
    return FixedEps(groups, {"lr": lr, "betas": betas})

def adam(groups, **settings):
    return torch.optim.AdamW(groups, **settings)
"""


class Driven(RecorderTest):
    def statuses(self, subject, *flags, status=0):
        (self.folder / "mine.py").write_text(FACTORIES)
        cases = self.report(
            "--subject",
            subject,
            *PYTHON,
            "--model",
            "40x30+7",
            "--steps",
            "4",
            *flags,
            status=status,
        )["cases"]
        return [case["status"] for case in cases]

    def test_the_package_passes_on_awkward_gradients(self):
        flags = ("--optimizer", "lion", "--grads", "gaussian,wide,sparse,nonfinite")
        self.assertEqual(self.statuses("mine.py:lion", *flags), ["pass"] * 4)

    def test_no_subject_is_judged_by_another_rule(self):
        both = ("--optimizer", "adam,lion")
        self.assertEqual(self.statuses("mine.py:lion", *both), ["skip", "pass"])
        self.assertEqual(
            self.statuses("mine.py:adam,torch", *both), ["pass", "pass", "skip", "skip"]
        )
        self.assertEqual(self.statuses("mine.py:adam_with_no_eps", *both, status=3), ["skip"] * 2)
