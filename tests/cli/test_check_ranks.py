"""What `check` makes of ranks, norms and clipping."""

import math

from trace_harness import TraceTest
from traces import ADAM, over_two_ranks, sampled, squares, train


class Ranks(TraceTest):
    def with_norms(self, norm_of):
        steps = train()
        for step in steps:
            step.metadata["grad_norm"] = math.sqrt(norm_of(step))
        return over_two_ranks(steps)

    def test_the_norm_counts_each_replica_once(self):
        case = self.checked(self.save(self.with_norms(squares)))
        self.assertEqual(list(case["checks"]), ["step", "grad_norm", "resume", "replicas"])
        doubled = self.with_norms(lambda step: squares(step) + squares(step, "grad/fc.bias"))
        self.assertIn("once for each rank", self.failure(self.save(doubled), "grad_norm")["cause"])
        own = self.with_norms(squares)
        own[1].metadata["grad_norm"] = math.sqrt(squares(own[1]))
        self.assertIn("not summed over ranks", self.failure(self.save(own), "grad_norm")["cause"])

    def test_replicas_one_bit_apart_fail_whether_or_not_they_are_listed(self):
        for is_listed in (True, False):
            ranks = over_two_ranks(train([1]))
            ranks[1].values("grad/fc.bias")[5] *= 1 + 2**-23
            for step in [] if is_listed else ranks:
                del step.metadata["tensors"]["fc.bias"]
            failure = self.failure(self.save(ranks), "replicas")["failure"]
            self.assertEqual([failure[key] for key in ("rank", "against_rank", "index")], [1, 0, 5])

    def test_shards_must_tile_their_tensor_and_step_alike(self):
        def moved(ranks):
            ranks[1].metadata["tensors"]["fc.weight"]["shape"] = [13, 11]
            ranks[0].metadata["tensors"]["fc.weight"]["shape"] = [13, 11]

        def absent(ranks):
            ranks[1].metadata["groups"] = [ADAM | {"params": ["fc.weight"]}]
            del ranks[1].metadata["tensors"]["fc.bias"]
            ranks[1].tensors = {k: v for k, v in ranks[1].tensors.items() if k.endswith("weight")}

        for change, cause in [
            (moved, "no rank holds some"),
            (absent, "listed as a replica"),
            (lambda ranks: ranks[1].metadata.update(steps={"fc.weight": 7}), "different counts"),
        ]:
            ranks = over_two_ranks(train([1]))
            change(ranks)
            self.assertIn(cause, self.failure(self.save(ranks), "replicas")["cause"])

    def test_a_shards_failure_has_its_logical_index(self):
        ranks = over_two_ranks(train([1]))
        ranks[1].values("after/param/fc.weight")[7] += 1
        self.assertEqual(self.failure(self.save(ranks))["failure"]["index"], 11 + 6 + 2)

    def test_a_missing_rank_is_no_verdict_but_a_failure_outranks_it(self):
        ranks = over_two_ranks(train())[:-1]
        self.assertIn(
            "step 3 has no file of rank 1", self.checked(self.save(ranks), status=3)["reason"]
        )
        ranks[0].values("after/param/fc.weight")[0] += 1
        self.failure(self.save(ranks))

    def test_clipping_is_held_to_the_logical_norm(self):
        (step,) = train([1])
        norm = math.sqrt(squares(step))
        clip = {"grad_norm": norm, "max_norm": norm / 2}
        self.checked(self.save(train([1], grad_scale=norm / 2 / (norm + 1e-6), **clip)))
        self.assertIn(
            "not clipped", self.failure(self.save(train([1], **clip)), "grad_norm")["cause"]
        )
        # In place: what was saved is what was left.
        self.checked(self.save(train([1], grad_norm=2 * norm, max_norm=norm)))
        self.failure(self.save(train([1], grad_norm=3 * norm, max_norm=2 * norm)), "grad_norm")

    def test_the_sums_may_be_from_before_an_unscaling_in_place(self):
        for carried, status in ((1, 0), (16, 1)):
            (step,) = train([1], loss_scale=16)
            step.metadata["grad_norm"] = math.sqrt(squares(step)) / carried
            step.metadata["tensors"] = {
                name: {"grad_sumsq": squares(step, f"grad/{name}") * (16 / carried) ** 2}
                for name in ("fc.weight", "fc.bias")
            }
            self.checked(self.save([step]), status=status)

    def test_a_sampled_norm_needs_the_sums(self):
        whole = squares(train([1])[0], "grad/fc.weight")
        (step,) = sampled(train([1], grad_norm=1), lambda t: [[0, 64]])
        self.assertIn("no grad_sumsq", self.checked(self.save([step]))["warnings"][0])
        step.metadata["tensors"]["fc.weight"]["grad_sumsq"] = whole
        self.failure(self.save([step]), "grad_norm")
        step.metadata["grad_norm"] = math.sqrt(whole + squares(step, "grad/fc.bias"))
        self.checked(self.save([step]))

    def test_a_run_over_ranks_records_what_check_passes(self):
        self.optbench(
            "run",
            "--tp",
            "2",
            "--dp",
            "2",
            "--use-distributed-optimizer",
            "--steps",
            "2",
            "--layers",
            "1",
            "--clip-grad",
            "0.25",
            "--moment-dtype",
            "fp8",
            "--backend",
            "cpu",
            "--checks",
            "step",
            "--trace",
            "t",
        )
        case = self.checked("t", "--reference")
        self.assertEqual((case["config"]["world"], case["metrics"]["coverage"]), (4, 1))
        self.assertEqual(case["checks"]["grad_norm"]["status"], "pass")
