"""Jobs that diverge, stop training, or go wrong where the sample does not look."""

import copy
import itertools
import math

import torch
from optbench.step_choice import StepChoice
from torch.optim import SGD, Adam, AdamW
from training import RecorderTest, loss_of, network, train


class Divergence(RecorderTest):
    def test_one_value_outside_the_sample_is_found_whenever_it_comes(self):
        for slot, when, words in [
            ("param", 3, "1 value of 0.weight became infinite or NaN between steps 2 and 9"),
            ("exp_avg_sq", 10, "exp_avg_sq of 0.weight became infinite or NaN between steps 9"),
            (None, None, ""),
        ]:
            model = network()
            optimizer = AdamW(model.parameters())
            state = {"param": model[0].weight.data}
            for param in model.parameters():
                param.grad = torch.randn_like(param)
            with self.record(optimizer, model, [1, 2, 9], max_elements=2048) as recorder:
                for step in range(1, 13):
                    if step == when:
                        (state | optimizer.state[model[0].weight])[slot][5, 0] = math.inf
                    optimizer.step()
            case = self.checked(recorder.folder, status=int(slot is not None))
            self.assertIn(words, case.get("reason", ""))

    def test_loading_the_best_weights_at_the_end_does_not_hide_it(self):
        model = network()
        optimizer = AdamW(model.parameters())
        with self.record(optimizer, model, 2) as recorder:
            train(
                model, optimizer, 5, lambda step: step == 4 and model[2].bias.grad.fill_(math.nan)
            )
            model.load_state_dict(network().state_dict())
        self.failure(recorder.folder, "finite")

    def test_what_no_job_can_mean_is_its_failure_and_not_bad_input(self):
        for key, value, words in [
            ("lr", -1e-4, "the lr of group 0 is -0.0001 at step 3"),
            ("lr", math.nan, "the lr of group 0 is nan at step 3"),
            ("weight_decay", -0.1, "weight_decay must be"),
        ]:
            model = network()
            optimizer = AdamW(model.parameters())
            recorder = self.record(optimizer, model, [1, 2, 4])
            train(model, optimizer, 2)
            optimizer.param_groups[0][key] = value
            train(model, optimizer, 2)
            self.assertIn(words, self.failure(recorder.folder, "settings")["cause"])


class Skips(RecorderTest):
    def scaled(self, factor_at, steps, mode=None, scaler=None, between=None, is_given=True):
        model, scaler = network(), scaler or torch.amp.GradScaler("cpu")
        optimizer = AdamW(model.parameters(), **(mode or {}))
        recorder = self.record(optimizer, model, "1-4", scaler=scaler if is_given else None)
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            scaler.scale(loss_of(model) * factor_at(step)).backward()
            if between:
                scaler.unscale_(optimizer)
                between(model)
            scaler.step(optimizer)
            scaler.update()
        return recorder.folder

    def test_a_collapsed_scale_fails_and_a_few_overflows_do_not(self):
        for mode in ({"fused": True}, {"foreach": True}):
            stuck = self.scaled(lambda step: math.nan if step > 5 else 1, 25, mode)
            self.fails_until_allowed(stuck, "movement", "from 6 to 25 is skipped")
            self.checked(self.scaled(lambda step: math.nan if step % 8 < 3 else 1, 25, mode))

    def test_skips_are_seen_with_no_word_to_the_recorder(self):
        for stuck in (True, False):

            def factor_at(step, stuck=stuck):
                return math.nan if step > 5 and (stuck or step < 9) else 1

            self.checked(self.scaled(factor_at, 25, is_given=False), status=int(stuck))
            model = network()
            optimizer = AdamW(model.parameters())
            recorder = self.record(optimizer, model, None)
            for step in range(1, 26):
                optimizer.zero_grad()
                (loss_of(model) * factor_at(step)).backward()
                if torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01).isfinite():
                    optimizer.step()
            self.checked(recorder.folder, status=int(stuck))

    def test_a_finite_step_must_not_be_skipped_unless_it_was_clamped_to_be_finite(self):
        class Idle(torch.amp.GradScaler):
            def _maybe_opt_step(self, optimizer, *arguments):
                return None if optimizer.state else super()._maybe_opt_step(optimizer, *arguments)

        idle = self.scaled(lambda _: 1, 4, scaler=Idle("cpu"))
        self.fails_until_allowed(idle, "movement", "step 2 is skipped although")

        def clamp(model):
            for param in model.parameters():
                param.grad.nan_to_num_(0, 1, -1)

        self.checked(self.scaled(lambda step: math.inf if step == 2 else 1, 4, between=clamp))


class ZeroGradients(RecorderTest):
    def zeroed_at(self, is_zero, count, steps=None, set_to_none=False):
        model = network()
        optimizer = AdamW(model.parameters())
        recorder = self.record(optimizer, model, steps)
        for step in range(1, count + 1):
            model.zero_grad()
            if not (is_zero(step) and set_to_none):
                (loss_of(model) * (not is_zero(step))).backward()
            optimizer.step()
        return recorder.folder

    def test_they_fail_once_they_last(self):
        late = self.zeroed_at(lambda step: step > 3, 14)
        self.fails_until_allowed(late, "movement", "is zero at the recorded steps from 4 on")
        sparse = self.zeroed_at(lambda step: step > 3, 101, [1, 2, 3, 100, 101])
        self.assertIn("from 100 on", self.failure(sparse, "movement")["cause"])
        missing = self.zeroed_at(lambda _: True, 3, set_to_none=True)
        self.assertIn("no tensor has a gradient", self.failure(missing, "movement")["cause"])

    def test_late_in_a_job_one_such_step_is_followed_up(self):
        self.failure(self.zeroed_at(lambda step: step > 200, 240), "movement")
        self.checked(self.zeroed_at(lambda step: step > 200 and step % 8 > 0, 240))

    def test_some_batches_may_have_none(self):
        (note,) = self.checked(self.zeroed_at(lambda step: step % 4 != 1, 12))["notes"]
        self.assertIn("from 10 on", note)


class Untrained(RecorderTest):
    def test_16_bit_weights_that_lose_most_of_the_update_fail(self):
        lossy = self.recorded(lambda params: AdamW(params, lr=2e-5), torch.bfloat16)
        self.fails_until_allowed(lossy, "movement", "is bf16 with no fp32 master")
        self.checked(self.recorded(lambda params: AdamW(params, lr=1e-2), torch.bfloat16))

    def test_a_small_fp32_head_with_a_large_lr_does_not_hide_that(self):
        params = {"body": torch.randn(4000).bfloat16() / 8, "head": torch.randn(100)}
        optimizer = AdamW([{"params": params["body"], "lr": 2e-5}, {"params": params["head"]}], 0.1)
        recorder = self.record(optimizer, params)
        for param in params.values():
            param.grad = torch.randn_like(param)
        optimizer.step()
        self.assertIn("of the update is lost", self.failure(recorder.folder, "movement")["reason"])

    def test_parameters_that_are_replaced_under_the_optimizer_fail(self):
        for assigns in (True, False):
            model = network()
            optimizer = AdamW(model.parameters())
            with self.record(optimizer, model) as recorder:
                train(model, optimizer, 5)
                model.load_state_dict(copy.deepcopy(model.state_dict()), assign=assigns)
                train(model, optimizer, 3)
            self.checked(recorder.folder, status=int(assigns))

    def test_a_layer_that_no_optimizer_holds_fails(self):
        for second in ("none", "steps", "frozen"):
            model = network()
            model[0].requires_grad_(second != "frozen")
            optimizer, other = AdamW(model[2].parameters()), SGD(model[0].parameters(), 1e-12)
            recorder = self.record(optimizer, model)
            train(
                model,
                optimizer,
                4,
                after=(lambda _, o=other: o.step()) if second == "steps" else None,
            )
            if second == "none":
                self.fails_until_allowed(recorder.folder, "movement", "no optimizer holds it")
                self.checked(recorder.folder, "--allow", "untrained:0")
                self.checked(recorder.folder, "--allow", "untrained:*.bias", status=1)
            else:
                self.checked(recorder.folder, "--strict")

    def test_a_group_whose_lr_is_zero_fails_and_one_whose_updates_are_tiny_is_named(self):
        for lr in (0, 1e-14):
            model = network()
            groups = [
                {"params": model[0].parameters(), "lr": lr},
                {"params": model[2].parameters()},
            ]
            optimizer = SGD(groups, 0.1)
            recorder = self.record(optimizer, model)
            train(model, optimizer)
            if lr == 0:
                self.fails_until_allowed(recorder.folder, "movement", "its lr is 0")
            else:
                self.assertIn("0.weight never changed", self.checked(recorder.folder)["notes"][0])

    def test_masters_that_are_kept_by_hand_must_reach_the_model(self):
        # At the smaller lr, a whole tensor of the model may rightly stay as it is.
        for lr, copies in ((1e-2, False), (1e-2, True), (1e-7, True)):
            model = network(torch.bfloat16)
            pairs = [(param, param.detach().float()) for param in model.parameters()]
            optimizer = AdamW([master for _, master in pairs], lr=lr)
            recorder = self.record(optimizer, model)
            for _ in range(4):
                model.zero_grad()
                loss_of(model).backward()
                for param, master in pairs:
                    master.grad = param.grad.float()
                optimizer.step()
                for param, master in pairs if copies else ():
                    param.data.copy_(master)
            case = self.checked(recorder.folder, status=int(not copies))
            self.assertEqual("never copied to the model" in case.get("reason", ""), not copies)

    def test_what_may_be_a_choice_passes_and_is_named(self):
        model = network()
        model[1].register_forward_hook(lambda _module, _inputs, output: output.detach())
        optimizer = AdamW(model.parameters(), lr=1e-5)
        recorder = self.record(optimizer, model)
        lrs = [1e-5, 1e-5, 1e-6, 2e-6, 0, 0]
        train(model, optimizer, 6, lambda step: optimizer.param_groups[0].update(lr=lrs[step - 1]))
        words = " ".join(self.optbench("check", recorder.folder).stdout.split())
        for fact in (
            "0.bias and 0.weight got no gradient",
            "the lr of group 0 is 0 from step 5 on",
            "falls from 1e-05 to 1e-06 at step 3",
            "weight decay (it is below the step bound in group 0",
        ):
            self.assertIn(fact, words)


class OutsideTheSample(RecorderTest):
    RULES = (
        lambda params: AdamW(params, fused=True, weight_decay=0.1),
        lambda params: Adam(params, weight_decay=0.1, amsgrad=True, maximize=True),
        lambda params: SGD(params, 0.1, 0.9, nesterov=True, weight_decay=0.1),
        lambda params: SGD(params, 0.1, 0.5, dampening=0.2),
        lambda params: SGD(params, 0.1),
    )

    def with_stale_element(self, make, slot, step):
        """At that step, element 33,333 of the slot keeps its old value."""
        torch.manual_seed(0)
        weight = torch.randn(256, 256) / 50
        optimizer = make([weight])
        kept = []

        def values():
            return (optimizer.state.get(weight, {}) | {"param": weight})[slot].view(-1)

        recorder = self.record(optimizer, {"weight": weight}, 3, max_elements=2048)
        optimizer.register_step_post_hook(
            lambda *_: kept and values()[33333].copy_(kept.pop()).dim() or None
        )
        for number in (1, 2, 3):
            weight.grad = (torch.rand_like(weight) + 1) * number / 50
            if number == step:
                kept.append(values()[33333].clone())
            optimizer.step()
        return recorder.folder

    def test_one_stale_element_fails_under_every_rule(self):
        for make in self.RULES:
            honest = self.checked(self.with_stale_element(make, "param", None))
            self.assertIn("sums over every element outside the sample", honest["checked"])
            stale = self.failure(self.with_stale_element(make, "param", 3))
            self.assertIn("elements 33280 to 33535 of weight", stale["cause"])

    def test_so_does_one_stale_moment(self):
        for rule, slot in ((0, "exp_avg"), (0, "exp_avg_sq"), (2, "momentum_buffer")):
            folder = self.with_stale_element(self.RULES[rule], slot, 3)
            self.assertEqual(self.failure(folder)["failure"]["index"], 33280)

    def test_state_that_is_changed_between_steps_fails(self):
        for steps, change, words in [
            (3, lambda weight, _: weight[130, 53].mul_(1.01), "was changed between two steps"),
            ([1, 2, 6], lambda _, state: state["exp_avg_sq"].mul_(0), "by more than beta2 allows"),
        ]:
            weight = torch.ones(256, 256)
            weight.grad = torch.ones(256, 256)
            optimizer = AdamW([weight], weight_decay=0)
            recorder = self.record(optimizer, {"weight": weight}, steps, max_elements=2048)
            for step in range(1, 7):
                optimizer.step()
                if step == (2 if steps == 3 else 5):
                    change(weight, optimizer.state[weight])
            self.fails_until_allowed(recorder.folder, "resume", words)

    def test_the_next_sample_takes_in_a_block_that_looked_wrong(self):
        folder = self.with_stale_element(self.RULES[0], "param", 2)
        self.assertIn(b"[33280, 33536]", (folder / "step-000003.safetensors").read_bytes())


class LateFaults(RecorderTest):
    def test_the_default_steps_are_a_tenth_apart_for_the_whole_job(self):
        choice = StepChoice(None)
        steps = [step for step in range(1, 600_000) if choice.includes(step)]
        self.assertLess(len(steps), 250)
        for last, step in itertools.pairwise([*steps, 600_000]):
            self.assertLessEqual(step, max(last + 1, 1.1 * last))

    def test_a_fault_that_begins_late_is_found_with_a_smaller_sample(self):
        class Slips(SGD):
            def step(self):
                self.count = getattr(self, "count", 0) + 1
                for _ in range(1 if self.count < 5000 else 2):
                    super().step()

        weight = torch.zeros(8192)
        weight.grad = torch.randn(8192)
        optimizer = Slips([weight], 0.1)
        recorder = self.record(optimizer, {"weight": weight}, None)
        for _ in range(4999):
            optimizer.step()
        self.assertLessEqual(self.checked(recorder.folder)["metrics"]["coverage"], 0.25)
        for _ in range(501):
            optimizer.step()
        self.assertIn("2 times the declared", self.failure(recorder.folder)["cause"])


class Causes(RecorderTest):
    def test_a_lost_write_is_not_blamed_on_a_huge_eps(self):
        class OnlyDecays(AdamW):
            def step(self):
                decayed = [p.data * (1 - 1e-3 * 0.5) for p in self.param_groups[0]["params"]]
                super().step()
                self.param_groups[0]["params"][0].data.copy_(decayed[0])

        model = network()
        model[0].weight.data = model[0].weight.data.T.contiguous().T
        optimizer = OnlyDecays(model.parameters(), weight_decay=0.5)
        recorder = self.record(optimizer, model)
        train(model, optimizer)
        self.assertRegex(self.failure(recorder.folder)["cause"], "only the decay.*not contiguous")

    def test_a_tensor_that_is_listed_twice_is_named(self):
        def twice(params):
            optimizer = AdamW(params)
            optimizer.param_groups[0]["params"].append(optimizer.param_groups[0]["params"][0])
            return optimizer

        self.assertIn("0.weight is listed more", self.failure(self.recorded(twice))["cause"])
