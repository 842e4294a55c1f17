"""The rules of packages that are large, or that compile a kernel."""

import functools

import bitsandbytes as bnb
import torch
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam.zenflow_torch_adam import ZenFlowSelectiveAdamW
from emerging_optimizers.soap.soap import SOAP
from optbench.adapters.lookup import adapter_for
from test_elementwise import DrivenTest, RuleTest, stepping_as
from test_unknown_rules import UnknownRuleTest, on_ranks, plain
from training import network

WARM_UPS = {"t_alpha": 5, "t_beta3": 6}


class Packages(RuleTest):
    def test_ademamix_passes_with_its_warm_ups(self):
        for options in ({}, WARM_UPS):
            self.passes(functools.partial(bnb.optim.AdEMAMix, **options))
            self.checked(self.run_of(functools.partial(bnb.optim.AdEMAMix8bit, **options)))
        self.passes(functools.partial(bnb.optim.AdEMAMix, lr=0.01), torch.bfloat16)

    def test_ademamixs_mistakes_are_named(self):
        for actual, words in (
            ({"t_alpha": None}, "t_alpha has no effect"),
            ({"t_beta3": None}, "t_beta3 has no effect"),
            ({"alpha": 0}, "the slow moment does not reach the update"),
        ):
            folder = self.run_of(stepping_as(bnb.optim.AdEMAMix, WARM_UPS, actual), steps=3)
            self.assertIn(words, self.failure(folder)["cause"])

    def test_bitsandbytes_rmsprop_and_adagrad_pass(self):
        for kind in (bnb.optim.RMSprop, bnb.optim.Adagrad):
            self.passes(functools.partial(kind, weight_decay=0.1))
        for kind in (bnb.optim.RMSprop8bit, bnb.optim.Adagrad8bit):
            self.checked(self.run_of(kind))

    def test_deepspeeds_adagrad_passes(self):
        for decay in (0, 0.1):
            self.passes(functools.partial(DeepSpeedCPUAdagrad, weight_decay=decay))

    def test_a_packages_subclass_with_its_own_step_is_another_rule(self):
        adapter = adapter_for(ZenFlowSelectiveAdamW(network().parameters()))
        self.assertIn("replaces the step of AdamW", adapter.why)


class Driven(DrivenTest):
    def test_a_packages_optimizer_is_not_taken_for_adam(self):
        factory = "import optimi\ndef make(groups, **given): return optimi.{}(groups, **given)"
        for name in ("AdamW", "StableAdamW"):
            (self.folder / "mine.py").write_text(factory.format(name))
            self.assertEqual(self.statuses("--subject", "mine.py:make", status=3), ["skip"])
        self.assertEqual(
            self.statuses("--subject", "optimi", "--optimizer", "optimi_adam"), ["pass"]
        )

    def test_the_subjects_of_packages_pass(self):
        for subject, rule in (("bitsandbytes-8bit", "ademamix"), ("deepspeed-cpu", "adagrad")):
            self.assertEqual(self.statuses("--subject", subject, "--optimizer", rule), ["pass"])
        narrow = (
            "--main-params-dtype",
            "none",
            "--main-grads-dtype",
            "bf16",
            "--checks",
            "step,resume",
        )
        flags = ("--subject", "optimi", "--optimizer", "optimi_adam", "--optimi-kahan-sum", *narrow)
        self.assertEqual(self.statuses(*flags), ["pass"])


class Soap(UnknownRuleTest):
    def test_it_gets_the_checks_that_need_no_rule(self):
        make = functools.partial(SOAP, lr=1e-3)
        self.gets_the_checks_that_need_no_rule(make, "SOAP", "L")
        self.has_no_verdict(self.watched(on_ranks, make, False, ranks=2), "SOAP", "replicas")
        self.failure(self.watched(on_ranks, make, True, ranks=2), "replicas")

        def poisoned(params):
            def poison(optimizer, *_call):
                state = next(iter(optimizer.state.values()))
                if state["step"] == 3:
                    state["R"][0, 0] = torch.nan

            optimizer = make(params)
            optimizer.register_step_post_hook(poison)
            return optimizer

        self.fails(self.watched(plain, poisoned), "finite", "R of 0.weight")
