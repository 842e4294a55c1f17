"""What `check` passes and fails."""

import json
import math
import random
import shutil

from harness import ROOT
from trace_harness import TraceTest
from traces import ADAM, adam, bf16, sampled, train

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

    def test_a_pass_is_told_in_plain_words_and_names_only_a_formula_that_matches(self):
        text = self.optbench("check", self.save(train())).stdout
        self.assertRegex(text, r"\n +update ok, ")
        self.assertNotIn("formula", text.lower())
        known = self.optbench("check", SAMPLES / "ok-torch-fused").stdout
        self.assertIn("PyTorch's formula matches", known)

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


class Verdicts(TraceTest):
    def test_a_version_1_job_with_its_logs_and_states_still_opens(self):
        case = self.checked(SAMPLES / "recorder-restart", "--strict")
        self.assertLessEqual({"1 restart", "clipping"}, set(case["checked"]))

    def test_version_1_of_the_backward_passes_still_opens(self):
        checked = set(self.checked(SAMPLES / "recorder-passes")["checked"])
        self.assertLessEqual({"gradients", "the model's weights"}, checked)

    def test_the_gate_fails_a_restart_or_a_log_that_is_no_longer_checked(self):
        folder = shutil.copytree(SAMPLES / "recorder-restart", self.folder / "job")
        self.optbench("check", folder, "--json", "old.json")
        self.optbench("check", folder, "--baseline", "old.json")
        (folder / "state-000004-start.safetensors").unlink()
        done = self.optbench("check", folder, "--baseline", "old.json", status=1)
        self.assertIn("no longer checks restarts", done.stdout)
        for log in folder.glob("log-*"):
            log.unlink()
        done = self.optbench("check", folder, "--baseline", "old.json", status=1)
        self.assertIn("no longer checks the steps between", done.stdout)

    def test_one_trace_with_no_verdict_is_not_hidden_by_another(self):
        unanswered = self.save(map(skipped, train([1])))
        done = self.optbench("check", SAMPLES / "ok-contract", unanswered, status=3)
        self.assertIn("NO VERDICT: 1 pass, 1 skip", done.stdout)
        self.optbench("report", "results/latest.json", status=3)
        self.optbench("check", SAMPLES / "bad-decay-after-update", unanswered, status=1)

    def test_a_pass_ends_with_what_was_checked_and_what_was_not(self):
        words = " ".join(self.optbench("check", self.save(train([1, 3]))).stdout.split())
        checked, unchecked = words.partition("Checked: ")[2].split("Not checked: ")
        self.assertIn("update", checked)
        for topic in ("resume (no element", "replicas (one rank)", "clipping (", "gradients ("):
            self.assertIn(topic, unchecked)
        self.assertNotIn("equal", words.partition("equal: bit")[0])

    def test_an_update_that_is_zero_everywhere_is_no_verdict(self):
        still = self.save(train(declared=ADAM | {"lr": 0}))
        self.assertIn("zero for every weight", self.checked(still, status=3)["reason"])

    def test_a_negative_lr_or_norm_is_the_jobs_failure(self):
        for steps in (train(declared=ADAM | {"lr": -0.01}), train(grad_norm=-1)):
            self.assertIn(" is -", self.failure(self.save(steps), "settings")["cause"])

    def test_a_value_that_stops_being_finite_fails_and_one_that_never_was_passes(self):
        for first, status in ((2, 1), (0, 0)):
            steps = train([1, 3, 5])
            for step in steps[first:]:
                for when in ("before", "after"):
                    step.values(f"{when}/param/fc.bias")[4] = -math.inf
            case = self.checked(self.save(steps), status=status)
            self.assertEqual("between steps 3 and 5" in case.get("reason", ""), bool(status))

    def test_a_bad_allowance_is_refused_by_name(self):
        for text, words in [
            ("skip", "did you mean 'skips'"),
            ("skips:fc.bias", "takes no tensors"),
            ("edits:", "lacks a tensor's name"),
        ]:
            done = self.optbench("check", SAMPLES / "ok-contract", "--allow", text, status=2)
            self.assertIn(words, done.stderr)


class NarrowMoments(TraceTest):
    def test_the_update_may_take_them_rounded_but_not_halfway(self):
        for share, status in ((0, 0), (1, 0), (0.5, 1)):

            def rule(h, t, g, p, state, share=share):
                weight, moments = adam(h, t, g, p, state)
                m, v = moments["exp_avg"], moments["exp_avg_sq"]
                per_m = h["lr"] / (1 - 0.9**t) / (math.sqrt(v / (1 - 0.999**t)) + h["eps"])
                return weight + share * per_m * (m - bf16(m)), moments | {"exp_avg": bf16(m)}

            steps = train(rule=rule, storage={"exp_avg": {"dtype": "bf16"}})
            warnings = self.checked(self.save(steps), status=status)["warnings"]
            if status == 0:
                self.assertEqual(len(warnings), share)


class Codebooks(TraceTest):
    def test_the_nearest_code_passes_and_the_next_one_fails(self):
        storage = {"exp_avg": {"dtype": "codebook", "block": 256}}
        storage["exp_avg"]["codes"] = [code / 8 for code in range(-8, 9)]
        for choose, status in ((round, 0), (math.floor, 1)):
            (step,) = train([1], storage=storage)
            for name in ("fc.weight", "fc.bias"):
                values = step.values(f"after/exp_avg/{name}")
                scale = max(map(abs, values))
                values[:] = [choose(8 * value / scale) / 8 * scale for value in values]
            self.checked(self.save([step]), status=status)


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

    def test_another_warning_does_not_hide_that(self):
        (step,) = train([1])
        step.metadata["step"] = 10**6
        for key in list(step.tensors):
            if key.startswith("before/exp_avg"):
                del step.tensors[key]
        warnings = " ".join(self.checked(self.save([step]), status=1)["warnings"])
        self.assertIn("may have been lost", warnings)
        self.assertIn("resume not checked", warnings)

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

    def test_a_finite_gradient_that_is_skipped_fails_unless_it_is_allowed(self):
        steps = train(loss_scale=1)
        folder = self.save([*steps[:2], skipped(steps[2])])
        self.assertIn("--allow skips", self.failure(folder, "movement")["cause"])
        self.assertEqual(self.checked(folder, "--allow", "skips")["allowed"], ["skips"])
        # What to look at in the job comes first, also when the stored report is shown.
        for command in (("check", folder), ("report", "results/latest.json")):
            before, _, after = self.optbench(*command, status=1).stdout.partition("  next: ")
            self.assertNotIn("--allow", before)
            self.assertRegex(after, r"(?s)^look at the loss scaler.*or: [^\n]* --allow skips\n")
        steps[2].values("grad/fc.bias")[0] = math.inf
        self.assertNotIn("allowed", self.checked(self.save(steps), "--allow", "skips"))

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
