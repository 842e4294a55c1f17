"""Where two traces part."""

import json

from harness import ROOT
from trace_harness import TraceTest
from traces import ADAM, SHAPES, adam, over_two_ranks, sampled, train


class Diff(TraceTest):
    def diff(self, first, second, status=1):
        return json.loads(self.optbench("diff", first, second, "--json", "-", status=status).stdout)

    def against_honest(self, steps, status=1):
        return self.diff(self.save(train()), self.save(steps), status)

    def test_other_layouts_and_samples_of_one_run_are_the_same(self):
        for steps in (train(), over_two_ranks(train()), sampled(train(), lambda t: [[t, 50]])):
            self.assertEqual(self.against_honest(steps, 0)["changed"], "none")

    def test_one_bit_is_rounding_and_is_placed(self):
        ranks = over_two_ranks(train())
        ranks[5].values("after/exp_avg/fc.weight")[7] *= 1 + 2**-23
        result = self.against_honest(ranks)
        place = [result["first"][key] for key in ("step", "rank", "tensor", "index", "state")]
        self.assertEqual(
            (result["changed"], place), ("rounding", [3, 1, "fc.weight", 19, "exp_avg"])
        )

    def test_settings_gradients_and_starts_are_inputs(self):
        other_gradient = train()
        other_gradient[1].values("grad/fc.bias")[0] = 1
        other_start = train()
        other_start[0].values("before/param/fc.bias")[0] = 1
        for steps, state in [
            (train(declared=ADAM | {"eps": 1e-6}), "eps"),
            (train(grad_scale=0.5), "grad_scale"),
            (other_gradient, "grad"),
            (other_start, "initial param"),
        ]:
            result = self.against_honest(steps)
            self.assertEqual((result["changed"], result["first"]["state"]), ("inputs", state))

    def test_another_formula_is_mathematics_with_its_cause(self):
        result = self.against_honest(train(rule=lambda h, t, *rest: adam(h, min(t, 2), *rest)))
        self.assertEqual((result["changed"], result["first"]["step"]), ("mathematics", 3))
        self.assertIn(
            "the second is beyond the rounding bound: update 3 behaves as step 2",
            result["explanation"],
        )

    def test_rounding_does_not_hide_later_mathematics(self):
        steps = train(rule=lambda h, t, *rest: adam(h, min(t, 2), *rest))
        steps[0].values("after/exp_avg/fc.bias")[0] *= 1 + 2**-23
        self.assertIn("wrong at step 3", self.against_honest(steps)["warnings"][0])

    def test_what_was_not_compared_is_no_verdict(self):
        renamed = train(shapes={"fc.weight": [12, 11], "other": [12]})
        for steps in (train([5]), renamed, over_two_ranks(train())[:-1]):
            self.assertFalse(self.against_honest(steps, 3)["complete"])

    def test_sampled_columns_with_no_shape_are_compared_only_with_their_like(self):
        ranks = over_two_ranks(train())
        for step in ranks:
            step.metadata["tensors"]["fc.weight"]["ranges"] = [[0, 20]]
            step.tensors |= {
                k: ([20], v[:20]) for k, (_, v) in step.tensors.items() if k.endswith("weight")
            }
        self.against_honest(ranks, 3)
        self.diff(self.save(ranks), self.save(ranks), 0)

    def test_ranks_with_their_own_tensors_under_one_name_are_compared_rank_by_rank(self):
        def private(last_lr):
            ranks = []
            for rank, lr in enumerate((0.01, last_lr)):
                own = {name: {"replicas": [rank]} for name in SHAPES}
                ranks += train(declared=ADAM | {"lr": lr}, rank=rank, world_size=2, tensors=own)
                for step in ranks[-3:]:
                    step.rank = rank
            return self.save(ranks)

        self.diff(private(0.02), private(0.02), 0)
        self.assertEqual(self.diff(private(0.02), private(0.03))["first"]["rank"], 1)

    def test_the_version_1_sample_is_still_what_it_writes(self):
        data = ROOT / "tests/data"
        traces = "traces/ok-float-betas traces/bad-step-stuck-at-256"
        done = self.shell(f"cd {data} && optbench diff {traces} --json -", 1)
        sample = json.loads((data / "diff-v1.json").read_text())
        self.assertEqual({key: json.loads(done.stdout)[key] for key in sample}, sample)


def nudged(steps):
    """The same updates, from gradients whose every other element is off by a rounding."""
    for step in steps:
        for name in SHAPES:
            values = step.values(f"grad/{name}")
            values[::2] = [value * (1 + 2**-23) for value in values[::2]]
    return steps


class Equivalence(TraceTest):
    def diff(self, first, second, status):
        folders = self.save(first), self.save(second)
        return json.loads(self.optbench("diff", *folders, "--json", "-", status=status).stdout)

    def test_rounding_in_the_gradient_is_equivalent_under_any_layout(self):
        for steps in (nudged(train()), over_two_ranks(nudged(train()))):
            result = self.diff(train(), steps, 0)
            self.assertEqual((result["verdict"], result["changed"]), ("equivalent", "inputs"))
            self.assertEqual([step["step"] for step in result["gradients"]], [1, 2, 3])

    def test_the_limit_is_that_of_the_dtype_that_the_model_computed_in(self):
        for compute, scale, status in [("fp32", 1.01, 1), ("bf16", 1.01, 0), ("bf16", 1.1, 1)]:
            runs = train(compute=compute), train(compute=compute, grad_scale=scale)
            factor = self.diff(*runs, status)["factor"]
            self.assertAlmostEqual(factor or 0, scale if status else 0, 5)

    def test_what_comes_after_a_rounding_is_not_waved_through(self):
        def later(change):
            steps = nudged(train())
            change(steps[2])
            return steps

        def set_lr(step):
            step.metadata["groups"][0]["lr"] = 0.02

        def scale_bias(step):
            step.values("grad/fc.bias")[:] = [3 * g for g in step.values("grad/fc.bias")]

        def spoil_update(step):
            step.values("after/param/fc.bias")[0] += 1e-3

        for change, words in [
            (set_lr, "at step 3, for fc.weight, lr is 0.01 in the first and 0.02"),
            (scale_bias, "1 of 2 tensors differ by more than rounding: fc.bias is 3 times"),
            (spoil_update, "the second fails step"),
            (lambda step: step.values("grad/fc.bias").__setitem__(0, float("nan")), "fc.bias"),
            (lambda step: step.metadata.update(max_norm=9), "max_norm"),
        ]:
            self.assertIn(words, self.diff(train(), later(change), 1)["finding"])

    def test_other_initial_weights_are_never_equivalent(self):
        steps = nudged(train())
        steps[0].values("before/param/fc.bias")[0] *= 1 + 2**-23
        self.assertIn("other weights", self.diff(train(), steps, 1)["finding"])

    def test_a_difference_at_a_step_that_was_not_recorded_is_no_pass(self):
        def once_doubled(h, t, g, *rest):
            return adam(h, t, 2 * g if t == 2 else g, *rest)

        second = nudged(train([1, 4], once_doubled))
        self.assertIn("agree before step 4", self.diff(train([1, 4]), second, 3)["finding"])

    def test_the_lr_is_compared_at_every_logged_step(self):
        folders = self.save(train([1])), self.save(nudged(train([1])))
        for lrs, status in (((0.01, 0.01), 0), ((0.01, 0.02), 1)):
            for folder, lr in zip(folders, lrs, strict=True):
                head = {"format": "optbench-log", "version": 1, "first_step": 1}
                lines = [head, {"step": 1, "lr": [0.01]}, {"step": 2, "lr": [lr]}]
                (folder / "log-001.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
            self.optbench("diff", *folders, status=status)

    def test_a_tensor_that_was_not_compared_leaves_no_verdict(self):
        renamed = train(shapes={"fc.weight": [12, 11], "other": [12]})
        renamed[0].values("grad/fc.weight")[0] *= 1 + 2**-23
        self.assertEqual(self.diff(train(), renamed, 3)["verdict"], "no verdict")
