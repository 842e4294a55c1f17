"""Clipping that the recorder is shown, and PyTorch's own, which it finds."""

import itertools
import math
import warnings

import torch
from torch.nn.utils import clip_grad_norm_, get_total_norm
from torch.optim import AdamW
from training import RecorderTest, loss_of, network, scaled_run, train


class Clipping(RecorderTest):
    def job(self, is_wrapped=False):
        warnings.filterwarnings("ignore", ".*empty generator")
        model = network()
        optimizer = AdamW(model.parameters())
        recorder = self.record(optimizer, model)
        return (
            model,
            optimizer,
            recorder,
            recorder.clip_grad_norm_ if is_wrapped else clip_grad_norm_,
        )

    def test_it_must_come_between_the_backward_pass_and_the_step(self):
        for is_wrapped, place in itertools.product((False, True), ("early", "right", "late")):
            model, optimizer, recorder, clip = self.job(is_wrapped)
            for _ in range(3):
                model.zero_grad(set_to_none=is_wrapped)
                for now, then in [
                    ("early", lambda m=model: loss_of(m).backward()),
                    ("right", optimizer.step),
                    ("late", lambda: None),
                ]:
                    if now == place:
                        clip(model.parameters(), 0.01)
                    then()
            if place == "right":
                self.assertIn("clipping", self.checked(recorder.folder, "--strict")["checked"])
            else:
                self.fails_until_allowed(recorder.folder, "grad_norm", "before the backward pass")

    def test_under_accumulation_it_must_come_after_the_last_pass_alone(self):
        for clipped, status in (((2,), 0), ((1, 2), 1)):
            model, optimizer, recorder, clip = self.job()
            for part in (1, 2):
                loss_of(model).backward()
                if part in clipped:
                    clip(model.parameters(), 0.01)
            optimizer.step()
            self.checked(recorder.folder, status=status)

    def test_a_generator_that_is_used_up_clips_nothing(self):
        for is_wrapped in (False, True):
            model, optimizer, recorder, clip = self.job(is_wrapped)
            params = model.parameters()
            train(model, optimizer, 2, lambda _, c=clip, p=params: c(p, 0.01))
            self.fails_until_allowed(recorder.folder, "grad_norm", "step 2 was given no tensors")

    def test_the_wrapper_does_not_mend_a_function_that_walks_a_generator_twice(self):
        def walks_twice(params, max_norm):
            norm = get_total_norm([param.grad for param in params])
            for param in params:
                param.grad *= max_norm / norm
            return norm

        for kind, status in ((iter, 1), (list, 0)):
            model, optimizer, recorder, _ = self.job()
            loss_of(model).backward()
            norm = recorder.clipping(walks_twice)(kind(model.parameters()), 0.01)
            left = get_total_norm([param.grad for param in model.parameters()])
            optimizer.step()
            self.assertEqual(left == norm, bool(status))
            self.checked(recorder.folder, status=status)

    def test_a_skipped_steps_clipping_is_not_carried_into_the_next(self):
        for is_wrapped, factor in itertools.product((False, True), (math.inf, 1e4)):
            model, optimizer, recorder, clip = self.job(is_wrapped)
            for step in range(4):
                model.zero_grad(set_to_none=is_wrapped)
                (loss_of(model) * (factor if step == 1 else 1)).backward()
                if clip(model.parameters(), 0.01) < 100:
                    optimizer.step()
            case = self.checked(recorder.folder, "--strict")
            self.assertEqual(case["metrics"]["clipped_steps"], 3)

    def test_a_wrapped_function_may_unscale_first_or_ignore_its_argument(self):
        for ignores in (False, True):
            model, scaler = network(), torch.amp.GradScaler("cpu")
            optimizer = AdamW(model.parameters())
            recorder = self.record(optimizer, model, scaler=scaler)

            def clip(params, max_norm, job=(model, optimizer, scaler), ignores=ignores):
                job[2].unscale_(job[1])
                return clip_grad_norm_(job[0].parameters() if ignores else params, max_norm)

            scaled_run(model, optimizer, scaler, recorder.clipping(clip), unscales=False)
            self.assertIn("clipping", self.checked(recorder.folder, "--strict")["checked"])

    def test_a_negative_norm_is_the_jobs_failure(self):
        model, optimizer, recorder, _ = self.job()
        clip = recorder.clipping(lambda *_: torch.tensor(-1.0))
        train(model, optimizer, 2, lambda _: clip(model.parameters(), 0.01))
        self.assertIn("grad_norm is -1", self.failure(recorder.folder, "settings")["cause"])

    def test_a_limit_of_zero_copies_of_the_weights_and_a_late_clamp_fail(self):
        for before, after, check in [
            (lambda model: clip_grad_norm_(model.parameters(), 0), None, "movement"),
            (lambda model: clip_grad_norm_(model.state_dict().values(), 1), None, "grad_norm"),
            (None, lambda m: torch.nn.utils.clip_grad_value_(m.parameters(), 1), "grad_norm"),
        ]:
            self.failure(self.with_hooks(before, after), check)

    def with_hooks(self, *hooks):
        model, optimizer, recorder, _ = self.job()
        train(model, optimizer, 3, *(hook and (lambda _, h=hook: h(model)) for hook in hooks))
        return recorder.folder

    def test_a_batch_with_no_gradient_or_one_that_is_mended_after_it_is_no_fault(self):
        model, optimizer, recorder, clip = self.job()
        for factor in (1, None, math.nan, 1):
            model.zero_grad()
            if factor:
                (loss_of(model) * factor).backward()
            clip(model.parameters(), 0.01)
            for param in model.parameters() if factor else ():
                param.grad.nan_to_num_()
            optimizer.step()
        self.checked(recorder.folder)

    def test_other_uses_of_pytorchs_clipping_are_no_fault(self):
        def masked(model):
            clip_grad_norm_(model.parameters(), 0.01)
            model[0].weight.grad[0] = 0

        for before, after in [
            (None, lambda model: clip_grad_norm_(model.parameters(), math.inf)),
            (masked, None),
            (lambda model: [clip_grad_norm_(model[n].parameters(), 0.01) for n in (0, 1, 2)], None),
            (lambda model: clip_grad_norm_(model.parameters(), 0.01, norm_type=math.inf), None),
        ]:
            case = self.checked(
                self.with_hooks(before, after), "--allow", "gradient-edits:0.weight"
            )
            self.assertIn("clipping (", " ".join(case["not_checked"]))

    def test_pytorchs_inexact_norm_of_a_large_tensor_passes_and_one_off_in_another_way_fails(self):
        def error_of(grad):
            return float(grad.norm() / grad.double().norm()) - 1

        # Equal squares round the same way at every addition, by an amount that depends on them.
        grads = (torch.full((4096, 2048), value) for value in (0.1, 0.3, 0.7, 0.9))
        grad = max(grads, key=lambda grad: abs(error_of(grad)))
        self.assertGreater(abs(error_of(grad)), 0.002)

        def recorded(factor):
            weight = torch.zeros_like(grad, requires_grad=True)
            weight.grad = grad.clone()
            optimizer = torch.optim.SGD([weight], 0.1)
            recorder = self.record(optimizer, {"weight": weight})
            recorder.clipping(lambda *given: factor * clip_grad_norm_(*given))([weight], 1)
            optimizer.step()
            return recorder.folder

        self.assertIn("PyTorch's norm", " ".join(self.checked(recorded(1))["notes"]))
        self.failure(recorded(1 + error_of(grad)), "grad_norm")
        self.failure(recorded(1 - 2 * error_of(grad)), "grad_norm")

    def test_a_large_fp64_gradient_may_be_clipped_with_the_optimizers(self):
        weight = torch.zeros(4, requires_grad=True)
        other = torch.zeros(512, 512, dtype=torch.float64, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        recorder = self.record(optimizer, {"weight": weight})
        (weight.sum() + other.sum()).backward()
        clip_grad_norm_([weight, other], 1)
        optimizer.step()
        self.assertIn("clipping", self.checked(recorder.folder)["checked"])
