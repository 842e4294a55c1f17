"""What `check` passes, fails and refuses."""

import json
import math
import random

from harness import ROOT
from trace_harness import TraceTest
from traces import ADAM, SGD, adam, bf16, over_two_ranks, sampled, squares, train

SAMPLES = ROOT / "tests/data/traces"


def skipped(step):
    step.metadata["skipped"] = True
    for key in [key for key in step.tensors if key.startswith("before/")]:
        step.tensors[key.replace("before", "after")] = (
            step.tensors[key][0],
            list(step.values(key)),
        )
    return step


class Samples(TraceTest):
    def test_honest_ones_pass_and_are_given_their_formula(self):
        for name, formula in [
            ("ok-contract", "optbench's"),
            ("ok-contract-bf16-moments", "optbench's"),
            ("ok-float-betas", "Transformer Engine's"),
            ("ok-torch-fused", "PyTorch's"),
            ("ok-torch-foreach-bf16", "PyTorch's"),
        ]:
            self.assertIn(f"{formula} formula matches", self.checked(SAMPLES / name)["formula"])
        self.assertIn("no known formula", self.checked(self.save(train()))["formula"])

    def test_faulty_ones_fail_with_their_cause(self):
        stuck = self.failure(SAMPLES / "bad-step-stuck-at-256")
        self.assertIn("behaves as step 256", stuck["cause"])
        self.assertEqual(stuck["failure"]["step"], 300)
        late = self.failure(SAMPLES / "bad-decay-after-update")
        self.assertIn("decay is applied after the update", late["cause"])
        self.assertEqual(late["failure"]["tensor"], "fc.weight")

    def test_a_version_1_trace_of_the_recorder_still_opens(self):
        case = self.checked(SAMPLES / "recorder-v1", "--strict")
        self.assertEqual(list(case["checks"]), ["step", "grad_norm", "resume", "replicas"])

    def test_a_hazard_is_a_warning_that_strict_heeds(self):
        case = self.checked(SAMPLES / "ok-contract-bf16-moments", "--strict", status=3)
        self.assertIn("bf16 second moment cannot decay", case["warnings"][0])
        self.checked(SAMPLES / "ok-contract", "--strict", "--reference")
        self.checked(SAMPLES / "ok-torch-fused", "--reference", status=1)

    def test_a_folder_of_traces_is_a_case_for_each_and_a_repro_runs(self):
        report = json.loads(self.optbench("check", SAMPLES, "--json", "-", status=1).stdout)
        self.assertEqual(report["summary"]["fail"], 2)
        self.assertEqual(len(report["cases"]), len(list(SAMPLES.iterdir())))
        self.assertIn("shrinks the update", self.shell(report["cases"][0]["repro"], 1).stdout)


class Continuity(TraceTest):
    def test_state_that_changes_between_steps_fails_unless_it_is_edited(self):
        for change, cause in [
            (lambda value: 0, "was reset between steps"),
            (bf16, "was rounded to bf16"),
            (lambda value: 2 * value, "mark the step as edited"),
        ]:

            def changed(h, t, g, p, state, change=change):
                return adam(
                    h, t, g, p, state | {"exp_avg": change(state["exp_avg"])} if t == 3 else state
                )

            steps = train(rule=changed)
            for name in ("fc.weight", "fc.bias"):
                values = steps[2].values(f"before/exp_avg/{name}")
                values[:] = map(change, values)
            case = self.checked(self.save(steps), status=1)
            self.assertEqual(case["checks"]["step"]["status"], "pass")
            self.assertIn(cause, case["checks"]["resume"]["cause"])
            steps[2].metadata["edited"] = True
            self.assertIn("edited", self.checked(self.save(steps))["warnings"][0])

    def test_a_count_that_starts_again_fails(self):
        steps = train(rule=lambda h, t, *rest: adam(h, t if t < 3 else 1, *rest))
        steps[2].metadata["step"] = 1
        self.assertIn("from 2 to 1", self.failure(self.save(steps), "resume")["cause"])

    def test_a_parameter_that_is_not_its_masters_cast_fails(self):
        (step,) = train([1], cast=bf16)
        step.values("before/param/fc.bias")[3] = 1
        self.assertEqual(self.failure(self.save([step]), "resume")["failure"]["index"], 3)

    def test_steps_apart_are_not_joined(self):
        self.assertIn("resume not checked", self.checked(self.save(train([1, 3])))["warnings"][0])

    def test_samples_may_move_and_a_failure_has_its_logical_index(self):
        steps = sampled(train(), lambda t: [[0, 10], [20 + t, 40 + t], [130, 132]])
        self.assertEqual(self.checked(self.save(steps))["metrics"]["coverage"], 44 / 144)
        steps[2].values("after/exp_avg/fc.weight")[12] += 1
        self.assertEqual(self.failure(self.save(steps))["failure"]["index"], 25)


class Skips(TraceTest):
    def test_a_skipped_step_must_change_nothing(self):
        steps = train()
        self.checked(self.save([*steps[:2], skipped(steps[2])]))
        steps[2].values("after/exp_avg_sq/fc.bias")[0] *= 2
        self.assertIn("skipped step", self.failure(self.save(steps))["cause"])

    def test_a_finite_gradient_that_is_skipped_is_a_warning(self):
        steps = train(loss_scale=1)
        case = self.checked(self.save([*steps[:2], skipped(steps[2])]))
        self.assertEqual(case["warnings"], ["a step is skipped although its gradient is finite"])

    def test_unscaling_twice_fails_with_no_clipping_too(self):
        self.checked(self.save(train(loss_scale=16, grad_scale=1 / 16)), "--strict")
        twice = self.save(train(loss_scale=16, grad_scale=1 / 256))
        self.assertIn("twice", self.failure(twice, "grad_norm")["cause"])

    def test_a_bound_that_hides_every_update_is_no_verdict(self):
        steps = train([1], declared=ADAM | {"lr": 1e-6}, math="bf16")
        self.assertIn("larger than its bound", self.checked(self.save(steps), status=3)["reason"])

    def test_only_skipped_steps_are_no_verdict(self):
        self.assertEqual(
            self.checked(self.save(map(skipped, train([1]))), status=3)["status"], "skip"
        )

    def test_a_tensor_with_no_gradient_must_not_change(self):
        (step,) = train([1])
        del step.tensors["grad/fc.bias"]
        self.assertIn("has no gradient", self.failure(self.save([step]))["cause"])

    def test_an_overflow_that_is_applied_fails_where_the_trainer_could_know(self):
        (step,) = train([1], loss_scale=1)
        for key in ("grad", "after/param", "after/exp_avg", "after/exp_avg_sq"):
            step.values(f"{key}/fc.bias")[0] = math.nan
        self.assertIn("should be skipped", self.failure(self.save([step]), "grad_norm")["cause"])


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


class Noise(TraceTest):
    def rounded(self, carry):
        shapes = {"a": [600], "b": [600]}
        storage = {"param": {"dtype": "bf16", "rounding": "stochastic"}}
        return self.save(
            train(range(1, 7), shapes=shapes, store=lambda p: bf16(p, carry()), storage=storage)
        )

    def test_stochastic_rounding_must_be_unbiased_and_independent(self):
        draw = random.Random(1)
        self.assertEqual(
            self.checked(self.rounded(lambda: draw.getrandbits(16)))["checks"]["rounding"][
                "status"
            ],
            "pass",
        )
        for carry, cause in [
            (lambda: draw.getrandbits(15), "biased toward zero"),
            (
                iter([c for _ in range(6) for c in 2 * draw.choices(range(65536), k=600)]).__next__,
                "different tensors",
            ),
            (iter(6 * draw.choices(range(65536), k=1200)).__next__, "successive steps"),
            (
                iter([c for c in draw.choices(range(65536), k=900) for _ in range(8)]).__next__,
                "neighbouring",
            ),
        ]:
            self.assertIn(cause, self.failure(self.rounded(carry), "rounding")["cause"])


class BadInput(TraceTest):
    def refusal(self, *arguments):
        return self.optbench("check", *arguments, status=2).stderr

    def test_each_malformed_key_is_named(self):
        group = ADAM | {"params": ["fc.weight", "fc.bias"]}
        for metadata, words in [
            ({"optbench_trace": "2"}, "key 'optbench_trace'"),
            ({"optimizer": "lion"}, "unknown optimizer 'lion'"),
            ({"step": 0}, "key 'step'"),
            ({"step": 1.5}, "whole number"),
            ({"groups": "["}, "key 'groups'"),
            ({"groups": [group | {"params": ["fc.weight"]}]}, "fc.bias"),
            ({"groups": [group, group]}, "listed twice"),
            ({"groups": [{"params": [], "lr": 1}]}, "a group has no 'weight_decay'"),
            ({"groups": [group | {"amsgrad": True}]}, "max_exp_avg_sq"),
            ({"groups": [group | {"betas": [0.9, 1]}]}, "beta2"),
            ({"grad_scale": "nan"}, "key 'grad_scale'"),
            ({"skipped": "maybe"}, "true or false"),
            ({"math": "fp8"}, "key 'math'"),
            ({"steps": {"fc.wieght": 2}}, "no group lists 'fc.wieght'"),
            ({"storage": {"exp_avg": {"dtpye": "bf16"}}}, "unknown key 'dtpye'"),
            ({"storage": {"exp_avg": {"dtype": "fp8", "block": 100}}}, "power of two"),
            (
                {"storage": {"exp_avg": {"dtype": "codebook", "codes": [0], "block": 32}}},
                "2 to 256",
            ),
            ({"tensors": {"fc.bias": {"shape": [12], "offset": [1]}}}, "do not lie within"),
            ({"tensors": {"fc.bias": {"shape": [99], "ranges": [[0, 5]]}}}, "ranges hold 5"),
            ({"tensors": {"fc.bias": {"shape": [99], "ranges": [[6, 12], [0, 6]]}}}, "ascend"),
            ({"rank": 1, "world_size": 2}, "the file's name makes it 0"),
            ({"variants": ["tf"]}, "tensorflow-eps"),
        ]:
            (step,) = train([1])
            step.metadata |= metadata
            self.assertIn(words, self.refusal(self.save([step])), metadata)

    def test_an_unknown_key_is_a_warning(self):
        case = self.checked(
            self.save(train(declared=ADAM | {"amsgard": True, "fused": True}, max_grad_norm=1))
        )
        self.assertEqual(
            case["warnings"],
            [f"the unknown key '{key}' is ignored" for key in ("amsgard", "max_grad_norm")],
        )

    def test_nothing_is_judged_if_any_file_is_bad(self):
        folder = self.save(train(declared=SGD))
        last = folder / "step-000003.safetensors"
        self.assertIn("which this run reads", self.refusal(folder, "--json", last))
        last.write_bytes(last.read_bytes()[:-4])
        self.assertIn("cut short", self.refusal(SAMPLES / "ok-contract", folder))
        last.rename(folder / "step-three.safetensors")
        self.assertIn("is not named as", self.refusal(folder))
        self.assertIn("does not exist", self.refusal("nowhere"))
        self.assertFalse((self.folder / "results").exists())

    def test_a_name_cannot_drive_the_terminal(self):
        steps = train(
            [1], shapes={"a\x1b[2J": [40]}, rule=lambda h, t, g, p, s: (p, s), producer="\x1b[2J"
        )
        self.assertNotIn("\x1b", self.optbench("check", self.save(steps), status=1).stdout)
