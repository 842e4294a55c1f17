"""Jobs that are restarted from a checkpoint, with no `start`."""

import copy
import math

import optbench
import torch
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR, LambdaLR, OneCycleLR, StepLR
from training import RecorderTest, network, train

# Neither it nor a step beside it is among the default ones.
SAVED_AT = 47


def moments_of(saved):
    return saved["optimizer"]["state"].values()


def lose_state(saved):
    saved["optimizer"]["state"].clear()


def zero_moments(saved):
    for state in moments_of(saved):
        state["exp_avg"].zero_()


def narrow_moments(saved):
    for state in moments_of(saved):
        state["exp_avg_sq"] = state["exp_avg_sq"].bfloat16()


def spoil_one_value(saved):
    saved["optimizer"]["state"][0]["exp_avg"][40, 0] = 0


def lose_count(saved):
    for state in moments_of(saved):
        state["step"].zero_()


def narrow_weights(saved):
    saved["model"] = {name: weight.bfloat16() for name, weight in saved["model"].items()}


def lose_one_weight(saved):
    saved["model"]["2.bias"] = network()[2].bias


def lose_weights(saved):
    saved["model"] = network().state_dict()


def change(**settings):
    return lambda saved: saved["optimizer"]["param_groups"][0].update(settings)


class Job:
    def __init__(self, schedule=None, saved=None, rule=AdamW):
        self.model = network()
        self.optimizer = rule(self.model.parameters(), lr=1e-3)
        self.parts = {"model": self.model, "optimizer": self.optimizer}
        if schedule:
            self.parts["scheduler"] = schedule(self.optimizer)
        self.load(saved or {})

    def load(self, saved):
        for name, state in copy.deepcopy(saved).items():
            self.parts[name].load_state_dict(state)

    def save(self, *names):
        return copy.deepcopy({name: self.parts[name].state_dict() for name in names or self.parts})

    def train(self, steps):
        scheduler = self.parts.get("scheduler")
        train(self.model, self.optimizer, steps, after=scheduler and (lambda _: scheduler.step()))


class Restarts(RecorderTest):
    def restarted(self, spoil=None, schedule=None, names=(), runs_on=3, steps=None):
        first = Job(schedule)
        with self.record(first.optimizer, first.model, steps) as recorder:
            first.train(SAVED_AT)
            saved = first.save(*names)
            first.train(runs_on)
        if spoil:
            spoil(saved)
        second = Job(schedule, saved)
        with optbench.record(second.optimizer, second.model, recorder.folder):
            second.train(4)
        return recorder.folder

    def test_a_whole_one_passes_wherever_the_job_had_got_to(self):
        for runs_on, steps in ((0, None), (3, None), (3, [1])):
            case = self.checked(self.restarted(runs_on=runs_on, steps=steps), "--strict")
            self.assertIn("1 restart", case["checked"])

    def test_each_loss_is_named(self):
        for spoil, words in [
            (lose_state, "goes on from step 47, but exp_avg of 0.weight is fresh"),
            (zero_moments, "exp_avg of 0.weight is zero"),
            (narrow_moments, "exp_avg_sq of 0.weight is rounded to bf16"),
            (spoil_one_value, "exp_avg of 0.weight is not what was saved"),
            (lose_count, "0 updates behind it, not 47"),
            (narrow_weights, "0.weight is rounded to bf16"),
            (lose_one_weight, "2.bias is not what was saved"),
            (lose_weights, "0.weight is not what was saved"),
            (change(weight_decay=0.1), "weight_decay of 0.weight is 0.1, and was 0.01"),
            (change(lr=2e-3), "the lr of group 0 is 0.002, and was 0.001"),
        ]:
            with self.subTest(words):
                self.fails_until_allowed(self.restarted(spoil, steps=2), "resume", words)

    def test_a_checkpoint_of_the_weights_alone_loses_the_state(self):
        for steps in (None, [1, 2, 3]):
            folder = self.restarted(names=["model"], steps=steps)
            self.fails_until_allowed(folder, "resume", "is fresh")
        folder = self.restarted(narrow_weights, names=["model"])
        self.assertIn("rounded to bf16", self.failure(folder, "resume")["also"][0])

    def test_a_schedule_must_keep_its_position(self):
        for schedule in (
            lambda optimizer: CosineAnnealingLR(optimizer, 100),
            lambda optimizer: StepLR(optimizer, SAVED_AT + 1),
            lambda optimizer: OneCycleLR(optimizer, 1e-2, 100),
            lambda optimizer: LambdaLR(optimizer, lambda step: min(1, step / 10)),
        ):
            self.checked(self.restarted(schedule=schedule, steps=2), "--strict")
            lost = self.restarted(schedule=schedule, names=["model", "optimizer"], steps=2)
            self.assertIn("--allow new-lr", self.failure(lost, "resume")["cause"])

    def test_an_lr_that_the_job_sets_itself_must_go_on(self):
        def lr_at(step):
            return 1e-3 * (1 + math.cos(step // 3 / 4))

        for resumed_at, status in ((12, 0), (0, 1), (24, 1)):
            folder, saved = self.folder / f"from-{resumed_at}", None
            for first, count in ((0, 12), (resumed_at, 3)):
                job = Job(saved=saved)
                with optbench.record(job.optimizer, job.model, folder, 1):
                    for step in range(first, first + count):
                        job.optimizer.param_groups[0]["lr"] = lr_at(step)
                        job.train(1)
                    saved = job.save()
            self.checked(folder, status=status)

    def test_a_schedule_that_the_job_keeps_itself_must_not_start_over(self):
        for loses_place in (False, True):
            folder, saved = self.folder / f"lost-{loses_place}", None
            for first in (0, 0 if loses_place else 12):
                job = Job(saved=saved)
                group = job.optimizer.param_groups[0]
                group["lr"] = group["lr"] if saved else 1e-4
                with optbench.record(job.optimizer, job.model, folder, 1):
                    for step in range(first + 2, first + 14):
                        job.train(1)
                        group["lr"] = 1e-4 * min(step, 20 / step)
                    saved = job.save()
            case = self.checked(folder, status=int(loses_place))
            self.assertEqual("starts over" in case.get("reason", ""), loses_place)

    def test_a_checkpoint_that_the_recorder_did_not_see_is_judged_by_its_count(self):
        def schedule(optimizer):
            return CosineAnnealingLR(optimizer, 100)

        for spoil, words in [
            (lambda saved: None, None),
            (lambda saved: saved.pop("scheduler"), "(last_epoch) is 0"),
            (change(weight_decay=0), "weight_decay of 0.weight is 0"),
        ]:
            first = Job(schedule)
            with self.record(first.optimizer, first.model, [1, 2, 40]) as recorder:
                first.train(SAVED_AT)
                unwatched = copy.deepcopy(first.optimizer)
                saved = first.save("model", "scheduler") | {"optimizer": unwatched.state_dict()}
                first.train(3)
            spoil(saved)
            second = Job(schedule, saved)
            with optbench.record(second.optimizer, second.model, recorder.folder):
                second.train(4)
            case = self.checked(recorder.folder, status=int(words is not None))
            self.assertIn(words or "saw no state_dict()", case.get("reason") or case["warnings"][0])

    def test_a_scheduler_that_is_not_saved_passes_if_its_lr_is_that_of_an_unbroken_run(self):
        names = ["model", "optimizer"]
        self.checked(self.restarted(schedule=lambda o: ExponentialLR(o, 0.9), names=names, steps=2))

    def test_one_that_restores_only_its_scheduler_is_no_new_run(self):
        folder = self.restarted(schedule=lambda o: StepLR(o, 99), names=["scheduler"], steps=2)
        self.assertIn("is fresh", self.failure(folder, "resume")["cause"])

    def test_a_declared_start_with_no_momentum_fails_in_a_new_folder_too(self):
        for momentum, status in ((0.9, 1), (0, 0)):
            folder = self.recorded(lambda params, m=momentum: SGD(params, 0.1, m), start=500)
            self.checked(folder, status=status)


class Loads(RecorderTest):
    def test_a_rollback_passes_if_it_is_whole(self):
        for spoil in (None, zero_moments, change(eps=1e-6)):
            job = Job()
            recorder = self.record(job.optimizer, job.model, None)
            job.train(SAVED_AT)
            saved = job.save()
            job.train(1)
            self.assertEqual(recorder.files[-1].name, "step-000048.safetensors")
            if spoil:
                spoil(saved)
            job.load(saved)
            job.train(1)
            self.assertEqual(recorder.files[-1].name, "step-000049.safetensors")
            case = self.checked(recorder.folder, status=int(spoil is not None))
            self.assertEqual("the load before step 49" in case.get("reason", ""), bool(spoil))

    def test_a_job_that_reads_its_state_at_every_step_does_not_fill_the_disk(self):
        job = Job()
        recorder = self.record(job.optimizer, job.model, 1)
        train(job.model, job.optimizer, 150, after=lambda _: job.optimizer.state_dict())
        self.assertEqual(len(list(recorder.folder.glob("state-*-save*"))), 100)

    def test_an_optimizer_that_is_built_anew_loses_the_state_unless_it_loads_it(self):
        for loads in (False, True):
            job = Job()
            recorder = self.record(job.optimizer, job.model)
            job.train(3)
            successor = AdamW(job.model.parameters())
            if loads:
                successor.load_state_dict(job.optimizer.state_dict())
            train(job.model, successor, 2)
            if loads:
                self.assertIn(
                    "the steps after 3", str(self.checked(recorder.folder)["not_checked"])
                )
            else:
                self.fails_until_allowed(recorder.folder, "resume", "a new AdamW")


class NewRuns(RecorderTest):
    def test_a_fresh_one_is_not_failed_for_the_old_ones_faults(self):
        def reseed(model):
            torch.manual_seed(1)
            for layer in (model[0], model[2]):
                layer.reset_parameters()

        def perturb(model):
            for param in model.parameters():
                param.data += 0.01 * torch.randn_like(param)

        for begin in (lambda _: None, reseed, perturb, lambda model: model.bfloat16().float()):
            old = Job()
            with self.record(old.optimizer, old.model) as recorder:
                old.train(4)
                old.optimizer.param_groups[0]["lr"] = -1
                old.train(1)
            self.checked(recorder.folder, status=1)
            new = Job()
            begin(new.model)
            optbench.record(new.optimizer, new.model, recorder.folder)
            new.train(3)
            self.assertIn("1 earlier run", str(self.checked(recorder.folder)["not_checked"]))

    def test_diff_counts_each_runs_steps_from_its_own_first(self):
        for name in ("twice", "twice", "once"):
            job = Job()
            with optbench.record(job.optimizer, job.model, self.folder / name):
                job.train(3)
        self.assertIn("of 3 steps are equal", self.optbench("diff", "twice", "once").stdout)

    def test_a_restart_still_answers_for_its_past(self):
        old = Job()
        with self.record(old.optimizer, old.model) as recorder:
            old.train(1)
            old.model[0].bias.data += 1
            old.train(2)
        new = Job(saved=old.save())
        optbench.record(new.optimizer, new.model, recorder.folder)
        new.train(2)
        self.assertEqual(self.failure(recorder.folder, "resume")["failure"]["step"], 2)

    def test_a_model_that_is_reset_in_place_begins_a_new_run(self):
        job = Job()
        initial = job.save("model")
        for _ in range(2):
            job.load(initial)
            optimizer = AdamW(job.model.parameters())
            optbench.record(optimizer, job.model, self.folder / "trace")
            train(job.model, optimizer, 3)
        self.checked(self.folder / "trace", "--strict")
