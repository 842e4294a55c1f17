"""Real checkpoints from the Hugging Face hub, and other people's readers on our files."""

import json

import numpy as np
import xxhash
from harness import CommandTest, decider_of
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file


def download(name):
    return snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])


class RealModels(CommandTest):
    def test_every_weight_of_gpt2_is_checked_in_each_moment_format(self):
        arguments = ("--moment-dtype", "fp32,bf16,fp16,fp8", "--steps", "5")
        report = self.report("--model", download("openai-community/gpt2"), *arguments)
        self.assertEqual(report["summary"]["pass"], 4)
        for case in report["cases"]:
            self.assertEqual(case["checks"][0]["compared"], (1 + 5) * 4 * 124_439_808)

    def test_a_probe_settles_the_drift_that_gpt2_is_too_large_for(self):
        arguments = ("--model", download("openai-community/gpt2"), "--moment-dtype", "bf16")
        cases = self.report(*arguments, "--adam-beta2", "0.95,0.999", status=1)["cases"]
        self.assertEqual(
            [
                (case["config"]["steps"], decider_of(case)["steps"], case["status"])
                for case in cases
            ],
            [(8, 100, "pass"), (8, 5000, "fail")],
        )

    def test_a_config_gives_the_shapes_of_its_checkpoint(self):
        for name in ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]:
            folder = download(name)
            cases = self.report(
                *("--model", f"{folder},{folder}/config.json", "--layers", "1", "--steps", "1")
            )["cases"]
            stored, implied = (case["metrics"] for case in cases)
            self.assertEqual(stored["elements"], implied["elements"])
            self.assertEqual(
                {tensor["name"] for tensor in stored["per_tensor"]},
                {tensor["name"] for tensor in implied["per_tensor"]},
            )

    def test_shards_give_the_digest_that_the_trace_implies(self):
        generator = np.random.default_rng(0)
        weights = {name: generator.standard_normal((40, 9), np.float32) for name in "ab"}
        for name, values in weights.items():
            save_file({name: values}, self.folder / f"{name}.safetensors")
        index = {"weight_map": {name: f"{name}.safetensors" for name in weights}}
        (self.folder / "model.safetensors.index.json").write_text(json.dumps(index))
        arguments = ("--model", ".", "--params-dtype", "fp32", "--steps", "1", "--trace", "trace")
        (case,) = self.report(*arguments)["cases"]

        step = load_file(self.folder / "trace/step-000001.safetensors")
        np.testing.assert_array_equal(step["before/param/b"], weights["b"])
        slots = ["param", "exp_avg", "exp_avg_sq"]
        state = b"".join(step[f"after/{slot}/{name}"].tobytes() for name in "ab" for slot in slots)
        self.assertEqual(case["digest"], xxhash.xxh3_128_hexdigest(state))
