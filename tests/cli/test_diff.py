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
