"""The rules that have no kernel, against their real packages, and mistakes beside their twins."""

import copy
import functools
import sys

import optbench
import optimi
import torch
from torch.optim import Adadelta, Adagrad, Adamax, NAdam, RAdam, RMSprop
from training import RecorderTest, network, train

DECAY = {"lr": 1e-2, "weight_decay": 0.1}
# Each class, with every option in at least one of its settings.
HONEST = {
    RAdam: [DECAY, DECAY | {"decoupled_weight_decay": True, "betas": (0.3, 0.9), "maximize": True}],
    NAdam: [DECAY, DECAY | {"decoupled_weight_decay": True, "momentum_decay": 2, "maximize": True}],
    Adamax: [{}, DECAY | {"betas": (0.5, 0.8), "maximize": True}],
    Adagrad: [{}, DECAY | {"lr_decay": 0.3, "initial_accumulator_value": 0.1, "maximize": True}],
    RMSprop: [{"centered": True}, DECAY | {"momentum": 0.9, "maximize": True}],
    Adadelta: [{}, {"rho": 0.4, "weight_decay": 0.1, "maximize": True}],
}
# RAdam begins to rectify at the sixth step.
STEPS = 7


class RuleTest(RecorderTest):
    def run_of(self, make, dtype=torch.float32, steps=STEPS, after=None, **options):
        model = network(dtype)
        optimizer = make(model.parameters())
        recorder = self.record(optimizer, model, **{"max_elements": 2048} | options)
        train(model, optimizer, steps, after=after and after(optimizer))
        return recorder.folder

    def passes(self, make, dtype=torch.float32, **options):
        """The sample's elements pass, and so do the sums over all others."""
        case = self.checked(self.run_of(make, dtype, **options))
        self.assertEqual(case["checks"]["step"]["status"], "pass")
        if dtype != torch.float16:
            self.assertIn("sums over every element outside the sample", case["checked"])
        return case


class Honest(RuleTest):
    def test_torch_optim_passes_in_each_mode_and_dtype(self):
        for kind, settings in HONEST.items():
            modes = [{"foreach": False}, {"foreach": True}] + [{"fused": True}] * (kind is Adagrad)
            for mode in modes:
                runs = [(torch.float32, each) for each in settings]
                # fp16 loses the usual eps.
                runs += [
                    (torch.bfloat16, settings[1]),
                    (torch.float16, settings[1] | {"eps": 1e-3}),
                ]
                for dtype, options in runs:
                    with self.subTest(kind=kind, dtype=dtype, **mode | options):
                        self.passes(functools.partial(kind, **options, **mode), dtype)

    def test_nadam_follows_a_scheduled_beta1(self):
        def schedule(optimizer):
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=10)
            return lambda _step: scheduler.step()

        self.passes(NAdam, after=schedule)

    def test_adagrad_takes_sparse_gradients(self):
        torch.manual_seed(0)
        table = torch.nn.Embedding(100, 40, sparse=True)
        optimizer = Adagrad(table.parameters())
        recorder = self.record(optimizer, table, max_elements=2048)
        for _ in range(3):
            optimizer.zero_grad()
            (table(torch.randint(30, (200,))) * torch.randn(200, 40)).sum().backward()
            optimizer.step()
        self.checked(recorder.folder)

    def test_a_new_run_with_an_initial_accumulator_is_no_restart(self):
        for seed in (0, 1):
            model = network()
            torch.manual_seed(seed)
            model[0].reset_parameters()
            optimizer = Adagrad(model.parameters(), initial_accumulator_value=0.1)
            with optbench.record(optimizer, model, self.folder / "trace"):
                optimizer.state_dict()
                train(model, optimizer, 3)
        self.optbench("check", self.folder / "trace")

    def test_optimi_passes_with_and_without_kahan_summation(self):
        for dtype, options in (
            (torch.float32, {}),
            (torch.float32, {"weight_decay": 0.1}),
            (torch.float32, {"weight_decay": 5e-4, "decouple_lr": True, "max_lr": 0.02}),
            (torch.bfloat16, {"weight_decay": 2, "decouple_wd": True}),
            (torch.bfloat16, {"weight_decay": 0.1, "foreach": True}),
            (torch.bfloat16, {"kahan_sum": False}),
            (torch.float16, {"eps": 1e-3}),
        ):
            with self.subTest(dtype=dtype, **options):
                self.passes(functools.partial(optimi.Adam, lr=1e-2, **options), dtype)

    def test_kahan_summation_keeps_the_updates_that_rounding_loses(self):
        small = functools.partial(optimi.AdamW, lr=1e-5)
        self.assertEqual(
            [
                text
                for text in self.passes(small, torch.bfloat16).get("warnings", [])
                if "master" in text
            ],
            [],
        )
        folder = self.run_of(functools.partial(small, kahan_sum=False), torch.bfloat16)
        self.assertIn("is lost", self.failure(folder, "movement")["reason"])


def stepping_as(kind, declared, actual, other=None):
    """The real class, which declares some settings and steps with others, or with other code."""

    class Mistaken(kind):
        def step(self):
            (group,) = self.param_groups
            kept = {key: group[key] for key in actual}
            group.update(actual)
            if other is None:
                super().step()
            else:
                with torch.no_grad():
                    other(self, group)
            group.update(kept)

    return functools.partial(Mistaken, **declared)


def as_adam(optimizer, group):
    inner = torch.optim.Adam(group["params"], group["lr"])
    inner.state = optimizer.state
    inner.step()


def with_eps_in_the_root(optimizer, group):
    for param in group["params"]:
        v = optimizer.state[param].setdefault("square_avg", torch.zeros_like(param))
        v.lerp_(param.grad.square(), 1 - group["alpha"])
        param.sub_(group["lr"] * param.grad / (v + group["eps"]).sqrt())


def spoiling(kind, spoil):
    """`spoil` gets the first weight, its state, and a copy of both from before the step."""

    class Spoilt(kind):
        def step(self):
            weight = self.param_groups[0]["params"][0]
            old = copy.deepcopy(self.state.get(weight, {})) | {"weight": weight.detach().clone()}
            super().step()
            spoil(weight.data, self.state[weight], old)

    return Spoilt


class Mistakes(RuleTest):
    def test_each_mistake_is_named_and_its_twin_passes(self):
        decoupled = {"decoupled_weight_decay": True}
        for kind, declared, actual, words in (
            (RAdam, DECAY, decoupled, "decay is decoupled"),
            (NAdam, DECAY | decoupled, {"weight_decay": 0}, "weight decay is not applied"),
            (NAdam, {}, {"momentum_decay": 0.04}, "momentum_decay is 0.04, not 0.004"),
            (Adamax, {}, {"betas": (0.999, 0.9)}, "beta1 and beta2 are swapped"),
            (Adagrad, {"lr_decay": 0.1}, {"lr_decay": 0}, "lr_decay has no effect"),
            (RMSprop, {"momentum": 0.9}, {"momentum": 0.8}, "momentum is 0.8, not 0.9"),
            (RMSprop, {}, {"maximize": True}, "added to the weight"),
            (Adadelta, {}, {"rho": 0.95}, "rho is 0.95, not 0.9"),
            (Adadelta, {}, {"eps": 1e-7}, "eps is 1e-07, not 1e-06"),
        ):
            with self.subTest(words):
                self.passes(stepping_as(kind, declared, {}), steps=3)
                folder = self.run_of(stepping_as(kind, declared, actual), steps=3)
                self.assertIn(words, self.failure(folder)["cause"])

    def test_another_formula_is_named(self):
        for kind, other, words in (
            (RAdam, as_adam, "nothing is rectified"),
            (NAdam, as_adam, "no Nesterov momentum"),
            (RMSprop, with_eps_in_the_root, "eps is on the wrong side"),
        ):
            with self.subTest(words):
                folder = self.run_of(stepping_as(kind, {}, {}, other), steps=3)
                self.assertIn(words, self.failure(folder)["cause"])

    def test_an_initial_accumulator_that_is_ignored_is_named(self):
        def make(params):
            return Adagrad([{"params": params, "initial_accumulator_value": 0.1}])

        cause = self.failure(self.run_of(make, steps=2))["cause"]
        self.assertIn("initial_accumulator_value has no effect", cause)

    def test_one_stale_weight_outside_the_sample_is_found(self):
        def keep_one(weight, _state, old):
            block = (weight - old["weight"]).view(-1)[1280:1536]
            at = 1280 + int(block.abs().argmax())
            weight.view(-1)[at] = old["weight"].view(-1)[at]

        for kind in (*HONEST, optimi.Adam):
            with self.subTest(kind):
                make = functools.partial(spoiling(kind, keep_one), lr=0.1)
                model = network()
                optimizer = make(model.parameters())
                recorder = self.record(optimizer, model, [2], max_elements=2048)
                train(model, optimizer, 2)
                self.assertIn("elements 1280 to 1535", self.failure(recorder.folder)["cause"])

    def test_a_lost_compensation_is_named(self):
        kind = spoiling(optimi.Adam, lambda _weight, state, _old: state["kahan_comp"].zero_())
        folder = self.run_of(functools.partial(kind, lr=1e-3), torch.bfloat16, steps=2)
        self.assertIn("compensation is not kept", self.failure(folder)["cause"])


class DrivenTest(RecorderTest):
    def statuses(self, *flags, status=0):
        small = ("--model", "20x30+7", "--steps", "7", "--backend", "cpu", "--threads", "1")
        report = self.report("--subject-python", sys.executable, *small, *flags, status=status)
        return [case["status"] for case in report["cases"]]


class Driven(DrivenTest):
    def test_the_packages_and_the_reference_pass_on_awkward_gradients(self):
        rules = ("--optimizer", ",".join(kind.__name__.lower() for kind in HONEST))
        flags = ("--subject", "torch,scalar", "--grads", "wide,sparse,nonfinite")
        self.assertEqual(self.statuses(*rules, *flags), ["pass"] * 36)

    def test_the_library_refuses_a_rule_that_it_has_no_kernel_for(self):
        self.assertIn(
            "needs a --subject", self.optbench("run", "--optimizer", "radam", status=2).stderr
        )
        self.assertNotIn("--radam-eps", self.optbench("run", "--help").stdout)
        self.assertIn("--radam-eps", self.optbench("list").stdout)

    def test_a_replay_ranks_no_format_of_a_moment_that_the_rule_lacks(self):
        for kind, has_second in ((torch.optim.AdamW, True), (torch.optim.SGD, False)):
            cases = self.optbench("list", "--grads", self.recorded(kind)).stdout
            self.assertEqual("exp_avg_sq_dtype" in cases, has_second)
