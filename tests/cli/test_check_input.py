"""What `check` refuses."""

import shutil

from harness import ROOT
from trace_harness import TraceTest
from traces import ADAM, SGD, train

SAMPLES = ROOT / "tests/data/traces"


class BadInput(TraceTest):
    def refusal(self, *arguments):
        return self.optbench("check", *arguments, status=2).stderr

    def test_each_malformed_key_is_named(self):
        group = ADAM | {"params": ["fc.weight", "fc.bias"]}
        for metadata, words in [
            ({"optbench_trace": "2"}, "key 'optbench_trace'"),
            ({"optimizer": "soap"}, "unknown optimizer 'soap'"),
            ({"step": 0}, "key 'step'"),
            ({"step": 1.5}, "whole number"),
            ({"groups": "["}, "key 'groups'"),
            ({"groups": [group | {"params": ["fc.weight"]}]}, "fc.bias"),
            ({"groups": [group, group]}, "listed twice"),
            ({"groups": [{"params": [], "lr": 1}]}, "a group has no 'weight_decay'"),
            ({"groups": [group | {"amsgrad": True}]}, "max_exp_avg_sq"),
            ({"groups": [group | {"betas": [0.9, 1]}]}, "beta2"),
            ({"groups": [group | {"lr": "fast"}]}, "key 'lr' must be a number"),
            ({"tensors": {"fc.bias": {"shape": [1e300]}}}, "shape must be a list of whole"),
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
        case = self.checked(self.save(train(declared=ADAM | {"amsgard": True})))
        self.assertEqual(case["warnings"], ["the unknown key 'amsgard' is ignored"])
        case = self.checked(self.save(train(declared=ADAM | {"fused": True}, max_grad_norm=1)))
        self.assertEqual(case["warnings"], ["the unknown key 'max_grad_norm' is ignored"])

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

    def test_a_log_may_be_cut_short_by_a_kill_and_is_otherwise_refused_by_line(self):
        folder = shutil.copytree(SAMPLES / "recorder-restart", self.folder / "job")
        log = folder / "log-002.jsonl"
        whole = log.read_text()
        log.write_text(whole + '{"step": 9')
        self.checked(folder)
        for line, words in [("{", "not JSON"), ('{"step": 1}', "must ascend")]:
            log.write_text(f"{whole}{line}\n")
            self.assertRegex(self.refusal(folder), f"log-002.jsonl: line 4: .*{words}")

    def test_backward_passes_that_are_cut_short_are_refused(self):
        folder = shutil.copytree(SAMPLES / "recorder-passes", self.folder / "job")
        passes = folder / "passes-000002.rank-1.safetensors"
        passes.write_bytes(passes.read_bytes()[:-4])
        self.assertRegex(self.refusal(folder), f"{passes.name}.*cut short")

    def test_a_name_cannot_drive_the_terminal(self):
        steps = train(
            [1], shapes={"a\x1b[2J": [40]}, rule=lambda h, t, g, p, s: (p, s), producer="\x1b[2J"
        )
        self.assertNotIn("\x1b", self.optbench("check", self.save(steps), status=1).stdout)
