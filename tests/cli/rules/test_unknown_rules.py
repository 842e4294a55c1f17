"""Jobs whose rule optbench does not know: no verdict if they are honest, and a failure if not."""

import functools
import math

import optbench
import optimi
import schedulefree
import torch
import torch_optimizer
from torch.nn.parallel import DistributedDataParallel
from training import loss_of, network
from watched_jobs import WatchTest

LBFGS = functools.partial(torch.optim.LBFGS, lr=0.1, max_iter=3, line_search_fn="strong_wolfe")


def run(model, optimizer, steps=3, fault=None):
    """Each step accumulates two passes, in a closure that always sees the same batches."""
    if hasattr(optimizer, "train"):
        optimizer.train()
    for step in range(1, steps + 1):
        seed = int(torch.randint(1 << 30, ()))

        def closure(seed=seed, step=step):
            torch.manual_seed(seed)
            optimizer.zero_grad()
            total = 0
            for turn in range(2):
                if fault == "lost pass" and turn == 1:
                    optimizer.zero_grad()
                loss = loss_of(model) * (math.nan if fault == "nan" and step == steps else 1)
                loss.backward()
                total += loss.detach()
            return total

        if type(optimizer).__name__ == "SOAP":  # It takes no closure.
            closure()
            optimizer.step()
        else:
            optimizer.step(closure)


def matrices():
    """A network with no biases, since SOAP takes only matrices."""
    model = network()
    model[0].bias = model[2].bias = None
    return model


def plain(make, fault=None):
    model = matrices()
    run(model, make(model.parameters()), fault=fault)


def on_ranks(make, diverges):
    model = DistributedDataParallel(matrices())
    torch.manual_seed(torch.distributed.get_rank())
    optimizer = make(model.parameters())
    if diverges and torch.distributed.get_rank() == 1:
        optimizer.param_groups[0]["lr"] *= 2
    run(model, optimizer)


def saving(make, file):
    model = matrices()
    optimizer = make(model.parameters())
    run(model, optimizer)
    if hasattr(optimizer, "eval"):
        optimizer.eval()
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    run(model, optimizer, 1)


def resuming(make, file, spoil=None):
    model = matrices()
    optimizer = make(model.parameters())
    weights, saved = torch.load(file, weights_only=False)
    if spoil:
        spoil(saved["state"])
    model.load_state_dict(weights)
    optimizer.load_state_dict(saved)
    run(model, optimizer, 2)


class UnknownRuleTest(WatchTest):
    def has_no_verdict(self, folder, name, *checked):
        (case,) = self.cases(folder, status=3)
        self.assertIn("the update was not checked", case["reason"])
        self.assertIn(name, case["reason"])
        self.assertLessEqual({"gradients", "finite state", *checked}, set(case["checked"]))
        self.assertNotIn("update", case["checked"])

    def restarted(self, make, spoil=None):
        file = self.folder / "checkpoint.pt"
        return self.watched(resuming, make, file, spoil, folder=self.watched(saving, make, file))

    def gets_the_checks_that_need_no_rule(self, make, name, key):
        """`key` is of an entry of its first tensor's state."""
        self.has_no_verdict(self.restarted(make), name, "1 restart")
        self.fails(self.restarted(make, dict.clear), "resume", "is fresh")
        halved = self.restarted(make, lambda state: state[0][key].mul_(0.5))
        self.fails(halved, "resume", f"{key} of 0.weight is not what was saved")
        self.failure(self.watched(plain, make, "lost pass"), "gradient")


class Unknown(UnknownRuleTest):
    def test_lbfgs(self):
        self.gets_the_checks_that_need_no_rule(LBFGS, "LBFGS", "prev_flat_grad")
        self.fails(self.watched(plain, torch.optim.LBFGS, "nan"), "finite", "NaN")

    def test_schedule_free(self):
        kind = schedulefree.AdamWScheduleFree
        self.gets_the_checks_that_need_no_rule(kind, "AdamWScheduleFree", "z")
        self.fails(self.watched(plain, kind, "nan"), "finite", "exp_avg_sq of 0.weight")
        self.has_no_verdict(self.watched(on_ranks, kind, False, ranks=2), "Free", "replicas")
        self.failure(self.watched(on_ranks, kind, True, ranks=2), "replicas")

    def test_record_takes_them_too(self):
        for kind in (torch.optim.ASGD, torch.optim.Rprop, schedulefree.RAdamScheduleFree):
            model = network()
            optimizer = kind(model.parameters())
            with optbench.record(optimizer, model, self.folder / kind.__name__) as recorder:
                run(model, optimizer)
            self.has_no_verdict(recorder.folder, kind.__name__)

    def test_a_wrapper_that_makes_another_rule_is_not_judged_as_the_one_inside(self):
        def job(wrap):
            model = matrices()
            optimizer = wrap(torch.optim.SGD(model.parameters(), lr=0.01))
            getattr(optimizer, "train", lambda: None)()
            for _ in range(7):
                loss_of(model).backward()
                optimizer.step()
                optimizer.zero_grad()

        self.passes(self.watched(job, lambda inner: inner), "update")
        self.has_no_verdict(self.watched(job, schedulefree.ScheduleFreeWrapper), "ScheduleFree")
        self.has_no_verdict(self.watched(job, torch_optimizer.Lookahead), "Lookahead")

    def test_a_look_alike_is_not_taken_for_the_rule_of_its_name(self):
        self.has_no_verdict(self.watched(plain, functools.partial(optimi.RAdam, lr=0.01)), "RAdam")

    def test_one_group_may_be_unknown_and_the_others_are_judged(self):
        class Partly(torch.optim.AdamW):
            def step(self, closure):
                closure()
                self.param_groups[0]["lr"] *= self.factor
                super().step()
                self.param_groups[0]["lr"] /= self.factor

        def settings(group):
            if group.get("is_odd"):
                raise optbench.UnknownOptimizerError("the head has a rule of its own")
            return {}

        def job(factor):
            model = network()
            groups = [{"params": model[0].parameters()}]
            optimizer = Partly([*groups, {"params": model[2].parameters(), "is_odd": True}])
            optimizer.factor = factor
            run(model, optimizer)

        optbench.describe(Partly, settings=settings)
        (case,) = self.cases(self.watched(job, 1), status=3)
        self.assertRegex(case["reason"], "update of 2.* was not checked: the head has a rule")
        self.assertIn("update", case["checked"])
        self.fails(self.watched(job, 2), "step", "2 times the declared")
