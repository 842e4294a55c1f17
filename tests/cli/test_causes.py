"""A failure's cause, on faults that the program's own catalogue has no part in."""

import functools
import itertools
import math

from trace_harness import TraceTest
from traces import ADAM, SGD, adam, bf16, sgd, train


def really(rule=adam, **settings):
    return lambda h, *rest: rule(h | settings, *rest)


def counting(count):
    return lambda h, t, *rest: adam(h, count(t), *rest)


def tensorflow(h, t, *rest):
    return adam(h | {"eps": h["eps"] / math.sqrt(1 - h["betas"][1] ** t)}, t, *rest)


class Causes(TraceTest):
    def cause(self, *arguments, **options):
        return self.failure(self.save(train(*arguments, **options)))["cause"]

    def test_known_mistakes_are_named(self):
        for rule, words in [
            (really(weight_decay=0), "weight decay is not applied"),
            (really(weight_decay=-0.1), "decay has the wrong sign"),
            (really(lr=-0.01, weight_decay=-0.1), "the update is added"),
            (really(decoupled_weight_decay=False), "decay is added to the gradient"),
            (really(betas=[0.9, 0.99609375]), "beta2 is 0.99609, its bf16 rounding"),
            (really(betas=[0.999, 0.9]), "swapped"),
            (really(lr=bf16(0.01)), "lr is 0.01001, its bf16 rounding"),
            (functools.partial(adam, eps_in_root=True), "inside the square root"),
            (counting(lambda t: 10**6), "no bias correction"),
            (counting(lambda t: t + 1), "the count is 1 ahead"),
            (counting(lambda t: 1), "behaves as step 1: the count is stuck"),
            (lambda h, t, g, *rest: adam(h, t, -g, *rest), "wrong sign"),
            (lambda h, t, g, *rest: adam(h, t, bf16(g), *rest), "first rounded to bf16"),
        ]:
            self.assertIn(words, self.cause(rule=rule))

    def test_the_settings_in_effect_are_fitted(self):
        for rule, words in [
            (really(lr=0.025), "lr is 0.025, 2.5 times"),
            (really(betas=[0.85, 0.999]), "beta1 is 0.85, not 0.9"),
            (really(betas=[0.9, 0.95]), "beta2 is 0.95, not 0.999"),
            (really(eps=1e-6), "eps is 1e-06, not 1e-08"),
            (really(weight_decay=0.03), "weight decay is 0.03, not 0.1"),
            (lambda h, t, g, *rest: adam(h, t, g / 8, *rest), "multiplied by 0.125, not 1"),
            (
                really(betas=[0.8, 0.98], eps=1e-5),
                "beta1 is 0.8, not 0.9; beta2 is 0.98, not 0.999; eps is 1e-05",
            ),
        ]:
            self.assertIn(words, self.cause(rule=rule))
        self.assertIn(
            "was reset", self.cause([40, 41], counting(lambda t: t if t < 40 else t - 39))
        )

    def test_sgd_has_its_own(self):
        for rule, words in [
            (really(sgd, nesterov=True), "Nesterov"),
            (really(sgd, momentum=0.5), "momentum is 0.5, not 0.9"),
            (really(sgd, dampening=0), "dampening is 0, not 0.25"),
            (lambda h, t, *rest: sgd(h, 2, *rest), "first step is dampened"),
        ]:
            self.assertIn(words, self.cause(rule=rule, declared=SGD))

    def test_a_dropped_tail_is_measured(self):
        index = itertools.cycle(range(144))

        def drops_tail(h, t, g, p, state):
            return (p, state) if next(index) in (129, 130, 131) else adam(h, t, g, p, state)

        self.assertEqual(
            self.cause(rule=drops_tail), "the last 3 elements of fc.weight never change"
        )

    def test_wrong_casts_and_formats_are_told_apart(self):
        self.assertIn("truncated", self.cause(cast=lambda value: bf16(value, 0)))
        self.assertIn("master is rounded to bf16", self.cause(cast=bf16, store=bf16))
        self.assertIn("zeros", self.cause(cast=lambda value: 0))

    def test_what_fits_nothing_is_not_given_a_cause(self):
        def odd(h, t, g, p, state):
            weight, moments = adam(h, t, g, p, state)
            return weight + 1e-4 * math.sin(1e4 * g), moments

        self.assertEqual(self.cause(rule=odd), "no known cause fits")

    def test_a_variant_passes_once_it_is_declared_and_only_then(self):
        for variant, steps in [
            ("tensorflow-eps", train(rule=tensorflow)),
            ("unscaled-decay", train(rule=really(weight_decay=10))),
            ("no-bias-correction", train(rule=counting(lambda t: 10**6))),
        ]:
            folder = self.save(steps)
            self.assertIn(f"--variant {variant}", self.failure(folder)["cause"])
            self.checked(folder, "--variant", variant)
            self.checked(self.save(train()), "--variant", variant, status=1)
            for step in steps:
                step.metadata["variants"] = [variant]
            self.assertEqual(self.checked(self.save(steps))["config"]["variants"], [variant])

    def test_an_unscaled_decay_acts_at_an_lr_of_zero(self):
        def decays(h, t, g, p, state):
            return p * (1 - h["weight_decay"]), adam(h, t, g, p, state)[1]

        def warming_up(rule):
            return self.save(train(numbers=(1,), rule=rule, declared=ADAM | {"lr": 0}))

        self.checked(warming_up(decays), "--variant", "unscaled-decay")
        self.checked(warming_up(adam), "--variant", "unscaled-decay", status=1)

    def test_ties_away_pass_once_declared(self):
        self.optbench("run", "faults", "--filter", "*B19*", "--trace", "t")
        self.assertIn("--variant ties-away", self.failure("t")["cause"])
        self.checked("t", "--variant", "ties-away")
