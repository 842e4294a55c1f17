"""The `gradient` and `model` checks, on watched jobs of one rank."""

import copy
import itertools
import math

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, parameters_to_vector
from torch.optim import SGD, AdamW
from torch.utils.checkpoint import checkpoint
from training import loss_of, network, train
from watched_jobs import WatchTest


def accumulate(after_pass=None, before_step=None, passes=4, dtype=torch.float32, clears=True):
    """`after_pass` gets the model, the step and the pass; `before_step` the first two."""
    model = network(dtype)
    optimizer = AdamW(model.parameters(), lr=0.01)
    for step in range(1, 7):
        if clears:
            optimizer.zero_grad()
        for number in range(1, passes + 1):
            (loss_of(model) / passes).backward()
            if after_pass:
                after_pass(model, step, number)
        if before_step:
            before_step(model, step)
        optimizer.step()


def each_gradient(change):
    return lambda model, *_: [change(param) for param in model.parameters()]


def own_clip(model, *_):
    norm = torch.stack([param.grad.norm() for param in model.parameters()]).norm()
    for param in model.parameters():
        param.grad *= min(1, 1e-5 / norm)


class Accumulation(WatchTest):
    def test_the_multiple_is_printed(self):
        for dtype in (torch.float32, torch.bfloat16):
            scale = "the gradient's scale (1 times the sum of 4 backward passes)"
            self.passes(self.watched(accumulate, dtype=dtype), scale)

    def test_a_lost_pass_is_named(self):
        def job(lost, dtype, passes):
            model = network(dtype)
            optimizer = AdamW(model.parameters(), lr=0.01)
            for _ in range(3):
                totals = [torch.zeros_like(param) for param in model.parameters()]
                for number in range(1, passes + 1):
                    model.zero_grad()
                    loss_of(model).backward()
                    for total, param in zip(totals, model.parameters(), strict=True):
                        param.grad = total.add_(param.grad * (number != lost))
                optimizer.step()

        for dtype, passes in itertools.product((torch.float32, torch.bfloat16), (4, 32)):
            self.passes(self.watched(job, None, dtype, passes))
            spoilt = self.watched(job, 3, dtype, passes)
            self.fails_until_allowed(spoilt, "gradient", f"pass 3 of {passes} is missing")

    def test_zero_grad_between_passes_fails_even_at_one_step(self):
        for steps in (range(7), [4]):

            def clear(model, step, number, steps=steps):
                if number == 3 and step in steps:
                    model.zero_grad()

            folder = self.watched(accumulate, clear)
            self.fails_until_allowed(folder, "gradient", "passes 1 to 3 of 4 are missing")

    def test_a_dry_run_and_a_dropped_batch_pass(self):
        def drop(model, step):
            if step in (1, 4):
                model.zero_grad()
                for _ in range(4):
                    loss_of(model).backward()

        (case,) = self.passes(self.watched(accumulate, None, drop))
        self.assertIn("at step 4, passes 1 to 4 of 8 are missing", case["notes"][0])

    def test_a_gradient_that_is_never_cleared_fails(self):
        for before_step in (None, lambda model, _: clip_grad_norm_(model.parameters(), 0.1)):
            folder = self.watched(accumulate, None, before_step, clears=False)
            self.fails(folder, "gradient", "the last step's gradient was never cleared")

    def test_a_gradient_that_is_cleared_before_every_other_step_fails(self):
        folder = self.watched(accumulate, None, lambda model, step: step % 2 or model.zero_grad())
        self.fails_until_allowed(folder, "gradient", "zero_grad comes just before the step")


class Clipping(WatchTest):
    def test_a_jobs_own_clipping_is_recognised_after_the_last_pass_alone(self):
        (case,) = self.cases(self.watched(accumulate, None, own_clip))
        self.assertIn("clips the whole gradient to a norm of 1e-05", case["notes"][0])
        self.fails(self.watched(accumulate, own_clip), "gradient", "clipped before the last pass")

    def test_clamps_and_clipping_by_module_pass(self):
        for clip in (
            lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 0.003),
            lambda model, _: nn.utils.clip_grad_value_(model[0].parameters(), 0.001),
            each_gradient(lambda param: param.grad.clamp_(-0.003, 0.003)),
            lambda model, _: [clip_grad_norm_(model[n].parameters(), 0.01) for n in (0, 2)],
        ):
            self.passes(self.watched(accumulate, None, clip))

    def test_a_loss_scale_must_be_applied_and_removed_before_the_clipping(self):
        def job(scales=True, unscales=True, uses_scaler=True, clip=None):
            model, scaler = network(), torch.amp.GradScaler("cpu")
            optimizer = AdamW(model.parameters())
            scaler.scale(torch.ones(()))
            for _ in range(4):
                optimizer.zero_grad()
                ((scaler.scale if scales else torch.clone)(loss_of(model) / 4096) * 0.5).backward()
                if unscales and uses_scaler:
                    scaler.unscale_(optimizer)
                if clip:
                    clip(model)
                if uses_scaler:
                    scaler.step(optimizer)
                    scaler.update()
                else:
                    optimizer.step()

        self.passes(self.watched(job))
        self.cases(self.watched(job, clip=own_clip))
        self.fails(self.watched(job, scales=False), "gradient", "not multiplied by the loss scale")
        self.fails(self.watched(job, uses_scaler=False), "gradient", "65536 is never divided out")
        early = self.watched(job, unscales=False, clip=own_clip)
        self.fails_until_allowed(early, "gradient", "clipped while still scaled")
        for clip in (
            lambda model: [clip_grad_norm_(model[n].parameters(), 1e-5) for n in (0, 2)],
            lambda model: nn.utils.clip_grad_value_(model.parameters(), 1e-6),
        ):
            self.passes(self.watched(job, clip=clip))
            self.fails(self.watched(job, unscales=False, clip=clip), "grad_norm", "still scaled")

    def test_a_jobs_own_loss_scale_must_be_divided_out_before_it_grows(self):
        def job(lag):
            model, scales = network(), [4, 4, 8, 8, 8]
            optimizer = AdamW(model.parameters())
            for step in range(4):
                optimizer.zero_grad()
                (loss_of(model) * scales[step]).backward()
                for param in model.parameters():
                    param.grad /= scales[step + lag]
                optimizer.step()

        self.passes(self.watched(job, 0))
        self.fails(self.watched(job, 1), "gradient", "divided by the next step's loss scale, 8")


class Edits(WatchTest):
    def test_each_edit_is_named_and_can_be_declared(self):
        for edit, words in [
            (lambda model, _: model[2].bias.grad.mul_(3), "2.bias gets 3 times the multiple"),
            (lambda model, _: model[0].weight.grad[:9].zero_(), "elements are set to zero"),
            (lambda model, _: setattr(model[2].bias, "grad", None), "does not reach the optimizer"),
            (each_gradient(lambda p: p.grad.add_(p.detach(), alpha=0.01)), "0.01 times the weight"),
            (each_gradient(lambda param: param.grad.neg_()), "negated"),
            (
                each_gradient(lambda p: p.grad.add_(torch.rand_like(p), alpha=1e-3)),
                "no known cause",
            ),
        ]:
            self.fails_until_allowed(self.watched(accumulate, None, edit), "gradient", words)

    def test_one_factor_for_all_passes_and_is_said_to_be_unexplained(self):
        folder = self.watched(accumulate, None, each_gradient(lambda param: param.grad.mul_(0.3)))
        self.assertIn("it is 0.3 times the sum", " ".join(self.checked(folder)["not_checked"]))


class HonestJobs(WatchTest):
    def test_hooks_penalties_checkpoints_and_tied_weights(self):
        def job():
            model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
            model[2].weight = model[0].weight
            optimizer = SGD(model.parameters(), lr=0.1)
            for step in range(4):
                optimizer.zero_grad()
                rows = torch.randn(4, 8, requires_grad=True)
                loss = model(rows).square().mean()
                grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
                for layer in model:
                    rows = checkpoint(layer, rows, use_reentrant=True)
                (rows.mean() + sum(grad.square().sum() for grad in grads)).backward()
                if step == 1:
                    model[0].bias.register_hook(lambda grad: grad.sign())
                optimizer.step()

        self.passes(self.watched(job))

    def test_a_gan_must_clear_what_its_critic_gets_from_the_other_step(self):
        def job(clears_first=False, steps_at_once=False):
            maker, critic = nn.Linear(4, 64), network()
            makers, critics = AdamW(maker.parameters()), AdamW(critic.parameters())
            for _ in range(5):
                makers.zero_grad()
                if clears_first:
                    critics.zero_grad()
                (-critic(maker(torch.randn(8, 4))).mean()).backward()
                if not steps_at_once:
                    makers.step()
                if not clears_first:
                    critics.zero_grad()
                critic(maker(torch.randn(8, 4)).detach()).mean().backward()
                loss_of(critic).backward()
                for optimizer in (makers, critics) if steps_at_once else (critics,):
                    optimizer.step()

        for steps_at_once in (False, True):
            self.assertEqual(len(self.passes(self.watched(job, False, steps_at_once))), 2)
        critic = self.cases(self.watched(job, True), status=1)[1]
        self.assertIn("pass 1 of 3 is from before another optimizer's step", critic["reason"])

    def test_two_optimizers_may_share_a_layer(self):
        def job():
            model = network()
            for optimizer in 4 * [AdamW(model.parameters()), SGD(model[0].parameters(), lr=0.1)]:
                train(model, optimizer, 1)

        self.passes(self.watched(job))

    def test_a_closure_and_a_batch_that_overflows(self):
        def job():
            model = network()
            optimizer = AdamW(model.parameters())

            def closure():
                for factor in (math.inf, 1):
                    optimizer.zero_grad()
                    (loss_of(model) * factor).backward()

            for _ in range(4):
                optimizer.step(closure)

        self.passes(self.watched(job))

    def test_gradients_that_are_set_by_hand_are_not_checked(self):
        def job():
            model = network()
            optimizer = AdamW(params := list(model.parameters()))
            for _ in range(3):
                grads = torch.autograd.grad(loss_of(model), params)
                for param, grad in zip(params, grads, strict=True):
                    param.grad = grad
                optimizer.step()

        self.assertIn("gradients (", " ".join(self.checked(self.watched(job))["not_checked"]))


def with_masters(is_flat, copies_from, clips=None):
    model = network(torch.bfloat16)
    average, params = copy.deepcopy(model), list(model.parameters())
    parts = [params] if is_flat else [[param] for param in reversed(params)]
    shapes = [(-1,) if is_flat else part[0].shape for part in parts]
    masters = [
        parameters_to_vector(part).detach().float().view(shape)
        for part, shape in zip(parts, shapes, strict=True)
    ]
    optimizer = AdamW(masters, lr=0.01)
    for step in range(5):
        model.zero_grad()
        loss_of(model).backward()
        clip_grad_norm_(params, 0.01 if clips == "before the copy" else math.inf)
        for master, part in zip(masters, parts, strict=True):
            master.grad = parameters_to_vector(p.grad for p in part).float().view_as(master)
        clip_grad_norm_(params, 0.01 if clips == "after the copy" else math.inf)
        optimizer.step()
        for master, part in zip(masters, parts, strict=True) if copies_from(step) else ():
            for param, values in zip(
                part, master.view(-1).split([p.numel() for p in part]), strict=True
            ):
                param.data.copy_(values.view_as(param))
    return average


class Masters(WatchTest):
    def test_a_jobs_own_masters_must_reach_the_model_at_every_step(self):
        for is_flat in (False, True):
            self.passes(self.watched(with_masters, is_flat, lambda _: True), "the model's weights")
            late = self.watched(with_masters, is_flat, lambda step: step != 2)
            self.fails(late, "model", "is updated, and never copied to the model")

    def test_the_models_gradients_must_be_clipped_before_the_masters_take_them(self):
        self.checked(self.watched(with_masters, False, lambda _: True, "before the copy"))
        late = self.watched(with_masters, False, lambda _: True, "after the copy")
        self.fails(late, "grad_norm", "after they were copied to the masters")

    def test_one_autocast_block_around_the_whole_loop_keeps_the_first_weights(self):
        def job(steps_in_a_block):
            model = network()
            optimizer = AdamW(model.parameters())
            for _ in range(4 // steps_in_a_block):
                with torch.autocast("cpu"):
                    train(model, optimizer, steps_in_a_block)

        self.passes(self.watched(job, 1))
        self.fails(self.watched(job, 4), "model", "one autocast block holds the whole loop")
