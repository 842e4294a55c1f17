"""`advise` on traces and recipes, and the axes that keep some tensors' state in fp32."""

import json
import re

from harness import ROOT, CommandTest, drift_of, refuse_constant
from trace_harness import TraceTest
from traces import ADAM, SGD, bf16, over_two_ranks, sampled, train

FAST_ADAM = ADAM | {"betas": [0.9, 0.95]}
SMALL_LLAMA = "llama:layers=2+hidden=16+ffn=16+heads=2+kv_heads=2+vocab=64"
FAST = ("--adam-beta2", "0.95")


def keys_of(value):
    """The keys of a JSON value at every depth, as dotted paths."""
    if isinstance(value, list):
        return set().union(*map(keys_of, value))
    if not isinstance(value, dict):
        return set()
    return set(value) | {f"{key}.{rest}" for key in value for rest in keys_of(value[key])}


def hold_to_schema(advice):
    """The published schema allows new keys. Here it does not, so that none goes undescribed."""
    # The PyTorch tests import this module too, and their environment has no jsonschema.
    import jsonschema

    schema = (ROOT / "docs/advice.schema.json").read_text()
    closed = schema.replace('"properties":', '"additionalProperties": false, "properties":')
    jsonschema.validate(advice, json.loads(closed))


class AdviceTest(TraceTest):
    def advice(self, *arguments, status=0):
        done = self.optbench("advise", *arguments, "--json", "-", status=status)
        self.text = done.stderr
        return json.loads(done.stdout, parse_constant=refuse_constant)

    def candidate(self, advice, ending):
        return next(entry for entry in advice["candidates"] if entry["flags"].endswith(ending))

    def replayed(self, trace, advice, *flags):
        """The case that replays the trace in the recommended formats. It must pass."""
        chosen = advice["recommendation"]["flags"].split()
        arguments = ("--grads", trace, "--checks", "drift", "--threads", "1")
        return self.report(*arguments, *chosen, *flags)["cases"][0]


class FromATrace(AdviceTest):
    def test_a_short_memory_takes_bf16_and_it_holds_on_the_whole_run(self):
        whole = train(range(1, 301), declared=FAST_ADAM)
        advice = self.advice(self.save([whole[n - 1] for n in (1, 2, 3, 30, 31)]))
        chosen = advice["recommendation"]
        self.assertEqual(chosen["flags"], "--params-dtype fp32 --moment-dtype bf16")
        lines = self.text.splitlines()
        self.assertTrue(lines[-1].endswith(chosen["flags"]))
        self.assertLessEqual(len(lines), 32)
        self.assertLessEqual(max(map(len, lines)), 100)
        self.assertIn("5 recorded steps", self.text)
        case = self.replayed(self.save(whole), advice)
        self.assertEqual(case["metrics"]["state_bytes_per_param"], chosen["state_bytes_per_param"])

    def test_a_long_memory_does_not(self):
        trace = self.save(train([1, 2, 3, 30, 31]))
        advice = self.advice(trace)
        stalled = self.candidate(advice, "--moment-dtype bf16")
        self.assertEqual(stalled["status"], "unsafe")
        self.assertIn("exp_avg_sq stalls", stalled["reason"])
        self.assertNotIn("--exp-avg-sq-dtype", advice["frameworks"]["megatron"]["use"])
        self.assertGreater(advice["memory"]["saved_bytes"], 0)
        self.replayed(trace, advice)

    def test_rounding_noise_is_not_hidden_by_a_few_steps_that_repeat(self):
        # Three steps that are drawn again and again move each weight in a straight line.
        whole = train(range(1, 301), declared=FAST_ADAM | {"lr": 3e-4}, cast=bf16)
        noisy = (
            "--main-params-dtype",
            "none",
            "--moment-dtype",
            "bf16",
            "--rounding",
            "stochastic",
        )
        self.report("--grads", self.save(whole), "--checks", "drift", *noisy, status=1)
        advice = self.advice(self.save(whole[:3]))
        self.assertEqual(self.candidate(advice, " ".join(noisy))["status"], "unsafe")
        self.assertIn("--main-params-dtype remainder", advice["recommendation"]["flags"])

    def test_it_keeps_in_fp32_only_the_tensors_that_need_it(self):
        shapes = {"fc.weight": [32, 32], "wte.weight": [8, 32], "norm.weight": [32]}
        for heavy, flag in (
            (None, ""),
            ("norm.weight", " --fp32-vectors"),
            ("wte.weight", " --fp32-state endswith:wte.weight"),
        ):
            steps = train(range(1, 5), declared=FAST_ADAM, shapes=shapes, cast=bf16)
            for slot in ("param", "master") if heavy else ():
                values = steps[0].values(f"before/{slot}/{heavy}")
                values[:] = [64.0] * len(values)
            trace = self.save(steps)
            advice = self.advice(trace, "--max-drift", "0.3")
            flags = advice["recommendation"]["flags"]
            self.assertRegex(flags, "--main-params-dtype none .* stochastic")
            self.assertIn(flag, flags)
            self.assertEqual("wte" in flags, heavy == "wte.weight")
            self.assertNotIn("fc.weight", flags)
            self.replayed(trace, advice, "--max-drift", "0.3")
            # The default model may have no tensor of that name.
            self.report(*flags.split(), "--steps", "2", "--checks", "reference")

    def test_it_takes_the_peak_of_a_schedule_and_the_lowest_of_the_groups(self):
        steps = train(range(1, 5), declared=FAST_ADAM)
        for step, factor in zip(steps, (0, 1, 0.5, 0), strict=True):
            (group,) = step.metadata["groups"]
            step.metadata["groups"] = [
                group | {"params": [name], "lr": factor * peak}
                for name, peak in (("fc.weight", 0.02), ("fc.bias", 0.004))
            ]
        self.advice(self.save(steps))
        self.assertIn("peak lr 0.004;", self.text)

    def test_gradients_that_show_nothing_are_replaced_and_it_says_so(self):
        idle = train(declared=FAST_ADAM)
        for step in idle:
            step.values("grad/fc.bias")[:] = [0.0] * 12
        for steps, sources in (
            (train(declared=FAST_ADAM), ["recorded", "recorded"]),
            (idle, ["recorded", "synthetic"]),
            (train([1, 2], declared=FAST_ADAM), ["synthetic", "synthetic"]),
        ):
            advice = self.advice(self.save(steps))
            self.assertEqual([family["gradients"] for family in advice["families"]], sources)
            self.assertEqual("synthetic" in self.text, "synthetic" in sources)

    def test_it_counts_whole_tensors_from_samples_and_shards(self):
        for steps, layout in (
            (sampled(train(declared=FAST_ADAM), lambda _: [[0, 32]]), "dp1"),
            (over_two_ranks(train(declared=FAST_ADAM)), "dp2"),
        ):
            advice = self.advice(self.save(steps))
            self.assertEqual(sum(family["elements"] for family in advice["families"]), 144)
            self.assertEqual(layout == "dp2", advice["memory"]["sharded"])
            scaled = self.candidate(advice, "--moment-dtype fp16")
            self.assertEqual(scaled["status"], "unjudged")

    def test_a_rule_with_one_moment_gets_one_format(self):
        trace = self.save(train(range(1, 5), declared=SGD))
        advice = self.advice(trace)
        self.assertNotRegex(advice["recommendation"]["flags"], "moment-dtype|exp-avg-sq")
        self.assertNotIn("use", advice["frameworks"]["megatron"])
        self.replayed(trace, advice)

    def test_an_unknown_rule_has_no_verdict_until_one_is_named(self):
        steps = train(declared=FAST_ADAM)
        for step in steps:
            step.metadata["optimizer"] = "unknown"
            step.metadata["groups"] = [
                {"params": ["fc.weight", "fc.bias"], "lr": 0.01, "weight_decay": 0}
            ]
            step.tensors = {key: v for key, v in step.tensors.items() if "exp_avg" not in key}
        trace = self.save(steps)
        refusal = self.advice(trace, status=3)
        self.assertIsNone(refusal["recommendation"])
        hold_to_schema(refusal)
        self.assertIn("NO VERDICT", self.text)
        self.assertIn(
            "bf16", self.advice(trace, "--optimizer", "adam", *FAST)["recommendation"]["flags"]
        )

    def test_the_threads_change_nothing(self):
        trace = self.save(train(declared=FAST_ADAM))
        self.assertEqual(self.advice(trace, "--threads", "1"), self.advice(trace, "--threads", "3"))

    def test_bad_input_exits_2(self):
        trace = self.save(train())
        (self.folder / "empty").mkdir()
        cut = self.save(train())
        with (cut / "step-000002.safetensors").open("r+b") as file:
            file.truncate(100)
        for arguments, words in (
            (["nowhere"], "does not exist"),
            (["empty"], "empty"),
            ([cut], "step-000002"),
            ([trace, trace], "unknown argument"),
            ([trace, "--model", "gpt2"], "its own tensors"),
            ([trace, "--json", trace / "step-000001.safetensors"], "--json"),
            (["--grads", trace], "as its argument"),
            (["--lr", "1e-3,1e-4"], "one value"),
            (["--model", "gpt2", "--tp", "7"], "tp 7"),
        ):
            self.assertIn(words, self.optbench("advise", *arguments, status=2).stderr)


class FromSettings(AdviceTest):
    def test_the_memory_is_plans_and_megatrons_flags_give_what_was_judged(self):
        script = (ROOT / "examples/recipes/megatron.sh").read_text()
        recipe = ("--from", ROOT / "examples/recipes/megatron.sh", "--model", SMALL_LLAMA)
        advice = self.advice(*recipe)

        def planned(*arguments):
            (case,) = json.loads(self.optbench("plan", *arguments, "--json", "-").stdout)["cases"]
            return case["config"], max(case["ranks"]["state_bytes"])

        self.assertEqual(advice["memory"]["present_state_bytes"], planned(*recipe)[1])
        chosen = planned(*recipe, *advice["recommendation"]["flags"].split())
        self.assertEqual(advice["memory"]["state_bytes"], chosen[1])
        self.assertGreater(advice["memory"]["saved_bytes"], 0)

        megatron = advice["frameworks"]["megatron"]
        flags = "--use-distributed-optimizer --use-precision-aware-optimizer"
        (self.folder / "new.sh").write_text(script.replace(flags, megatron["use"]))
        self.assertEqual(
            planned("--from", "new.sh", "--model", SMALL_LLAMA),
            planned(*recipe, *megatron["flags"].split()),
        )

        sample = json.loads((ROOT / "tests/data/advice-v1.json").read_text())
        self.assertLessEqual(keys_of(sample), keys_of(advice))
        hold_to_schema(sample)
        hold_to_schema(advice)

    def test_narrow_weights_need_real_ones(self):
        advice = self.advice("--model", "32x32", *FAST, "--lr", "0.1")
        for master in ("none", "kahan"):
            entry = self.candidate(advice, f"--main-params-dtype {master} --moment-dtype bf16")
            self.assertEqual(entry["status"], "unjudged")

    def test_a_looser_limit_admits_8_bit_state(self):
        flags = ("--model", "64x64", *FAST, "--params-dtype", "fp32")
        self.assertIn("not safe", self.advice(*flags)["frameworks"]["torchao"]["reason"])
        offers = self.advice(*flags, "--max-drift", "1e6")["frameworks"]
        for name in ("torchao", "bitsandbytes"):
            self.assertEqual(offers[name]["use"], f"{name}.optim.AdamW8bit(...)")
            self.assertTrue(offers[name]["flags"].endswith("--moment-dtype 8bit"))

    def test_muons_matrices_stay_in_fp32_beside_adams(self):
        job = ("--model", SMALL_LLAMA, "--optimizer", "muon", *FAST)
        chosen = self.advice(*job)["recommendation"]
        self.assertRegex(chosen["flags"], "--moment-dtype bf16 --fp32-state .*q_proj")
        self.assertNotIn("embed_tokens", chosen["flags"])
        (case,) = self.report(*job, *chosen["flags"].split(), "--steps", "2")["cases"]
        self.assertAlmostEqual(
            case["metrics"]["state_bytes_per_param"], chosen["state_bytes_per_param"]
        )

    def test_rules_that_have_no_kernel_or_little_state(self):
        for rule, ending in (
            (("radam", "--radam-beta2", "0.95"), "remainder --moment-dtype bf16"),
            (("adafactor",), "remainder --moment-dtype fp32"),
            (("adam", "--adam-beta2", "0.9999999"), "remainder --moment-dtype fp32"),
        ):
            flags = self.advice("--model", "16x16", "--optimizer", *rule)["recommendation"]["flags"]
            self.assertTrue(flags.endswith(ending), flags)


class Fp32State(CommandTest):
    def test_each_tensor_has_its_own_formats_on_one_rank_and_over_ranks(self):
        narrow = ("--moment-dtype", "fp8", "--state-block", "32", "--steps", "4", "--threads", "1")
        mixed = ("--fp32-state", "wte", "--fp32-vectors", "--backend", "cpu")
        masters = ("--main-params-dtype", "none,remainder")
        checks = ("--checks", "reference,step,resume")
        self.report(
            *narrow, *mixed, *masters, *checks, "--dp", "1,2", "--use-distributed-optimizer"
        )
        self.report(*narrow, *mixed, *checks, "--main-params-dtype", "none", "--trace", "trace")
        data = (self.folder / "trace/step-000001.safetensors").read_bytes()
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        for name, is_kept in (("wte.weight", True), ("ln_f.bias", True), ("wpe.weight", False)):
            self.assertEqual(
                any(re.match(f"after/master/.*{name}", key) for key in header), is_kept
            )

    def test_plan_counts_them(self):
        def state(*flags):
            done = self.optbench("plan", "--model", "2*64x64", *flags, "--json", "-")
            return json.loads(done.stdout)["cases"][0]["metrics"]["state_bytes"] / 4096

        narrow = ("--moment-dtype", "bf16", "--main-params-dtype", "none")
        self.assertEqual((state(*narrow), state(*narrow, "--fp32-state", "weight0")), (8, 16))

    def test_a_probe_does_not_take_an_fp32_tensor_for_its_whole_group(self):
        flags = ("--model", "64x64+32x64", "--low-memory", "--steps", "auto", "--checks", "drift")
        narrow = ("--moment-dtype", "fp8", "--state-block", "256", *FAST, "--grads", "wide")
        (case,) = self.report(*flags, *narrow, "--fp32-state", "weight0", status=1)["cases"]
        self.assertEqual(drift_of(case)["status"], "fail")
