"""Megatron Core in each layout and with each option that runs on CPUs, honest and with bugs."""

import json
import struct
import sys
import unittest
from dataclasses import replace

import megatron_jobs
import torch
from harness import ROOT
from megatron_harness import MegatronTest
from megatron_jobs import Job
from optbench.trace_file import SavedStep

EXPERTS = {"num_moe_experts": 4, "add_bias_linear": False}
GATED = {"gated_linear_unit": True}
SEQUENCE = {"sequence_parallel": True}
OVERLAPS = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 1000}
OFFLOAD = {"optimizer_cpu_offload": True, "use_precision_aware_optimizer": True}

ONE = Job(dtype="bf16")
DP = replace(ONE, ranks=2)
SHARDED = replace(DP, instances=1)
TP = replace(DP, tp=2)
SP = replace(TP, model=SEQUENCE)
PP = replace(DP, pp=2, tied=True)
EP = replace(DP, ep=2, model=EXPERTS)
CP = replace(DP, cp=2)
HALF = replace(DP, dtype="fp16")
SHARDED_HALF = replace(HALF, instances=1)
SHARDED_FP32 = replace(SHARDED, dtype="fp32")
OVERLAPPED = replace(SHARDED, ddp=OVERLAPS, optimizer={"overlap_param_gather": True})
OFFLOADED = replace(SHARDED, optimizer=OFFLOAD | {"optimizer_offload_fraction": 0.5})
PER_TOKEN = replace(DP, model={"calculate_per_token_loss": True})
FROZEN_STAGE = replace(DP, pp=2, frozen=".")
RESUMED = [replace(job, resumes_at=3) for job in (DP, SHARDED, OFFLOADED)]

# Each bug's check and cause, and the jobs that it is planted in. Those are its honest twins.
BUGS = {
    "sums_over_ranks": ("gradient", "summed over ranks, not averaged", [DP, SHARDED, CP, EP]),
    "averages_experts_over_their_own_group": ("gradient", "gets 2 times the multiple", [EP]),
    "counts_replicas_in_norm": ("grad_norm", "counted once for each rank", [TP]),
    "counts_tied_embedding_twice": ("grad_norm", "counted once for each rank", [PP]),
    "never_clips": ("grad_norm", "clip_grad is 0.3, and", [ONE, SHARDED, TP, FROZEN_STAGE]),
    "never_reduces": ("gradient", "rank 1 was not reduced", [DP, SHARDED, PER_TOKEN]),
    "never_reduces_tied_embedding": ("gradient", "unshared:embedding.word_embeddings", [PP]),
    "never_reduces_norms": ("replicas", "layernorm.weight is not summed", [SP]),
    "never_copies": ("step", "never copied to the parameter", [ONE, SHARDED, EP]),
    "never_gathers": ("model", "never gathers it", [SHARDED, SHARDED_FP32, OVERLAPPED, OFFLOADED]),
    "never_unscales": ("gradient", "1024 is never divided out", [HALF, SHARDED_HALF]),
    "never_steps": ("movement", "although its gradient is finite", [ONE, SHARDED, HALF]),
    "never_clears": ("gradient", "never cleared", [DP, SHARDED, PP]),
    "loses_first_microbatch": ("gradient", "pass 1 of 2 is missing", [SHARDED, FROZEN_STAGE]),
    "steps_with_another_eps": ("step", "eps is 1e-06, not 1e-08", [ONE, SHARDED]),
    "ignores_beta2": ("settings", "it is 0.95, and the step has 0.999", [ONE]),
    "resumes_without_state": ("resume", "the optimizer's state is not loaded", RESUMED),
}


def first_step_of(trace, kind):
    """By name, an fp32 array of the first step, put together from where the ranks say it lies."""
    wholes = {}
    for path in trace.glob("step-000001*"):
        step = SavedStep(path)
        for name, entry in step.value("tensors", {}).items():
            values = torch.frombuffer(bytearray(step.data(f"{kind}/{name}")), dtype=torch.float32)
            whole = wholes.setdefault(name, torch.full(entry["shape"], torch.nan))
            shard = entry.get("shard_shape") or shape_in(path, f"{kind}/{name}")
            box = (
                tuple(slice(at, at + n) for at, n in zip(entry["offset"], shard, strict=True))
                if "offset" in entry
                else ...
            )
            indices = torch.arange(whole.numel()).view_as(whole)[box].flatten()
            whole.view(-1)[indices[slice(*entry.get("span", [None]))]] = values
    return wholes


def shape_in(path, key):
    data = path.read_bytes()
    return json.loads(data[8 : 8 + struct.unpack("<Q", data[:8])[0]])[key]["shape"]


class PlantedBugs(MegatronTest):
    def test_each_fails_with_its_cause(self):
        for bug, (check, cause, jobs) in BUGS.items():
            for job in jobs:
                self.catches(job, bug, check, cause)

    def test_their_twins_pass(self):
        for job in {repr(job): job for *_, jobs in BUGS.values() for job in jobs}.values():
            for run in (self.watched, self.recorded):
                with self.subTest(job=job, way=run.__name__):
                    self.passes(run(job), *["1 restart"] * bool(job.resumes_at))


class HonestJobs(MegatronTest):
    def all_pass(self, *jobs):
        for job in jobs:
            with self.subTest(job=job):
                self.passes(self.watched(job))

    def test_options(self):
        recompute = {"recompute_granularity": "full", "recompute_method": "uniform"}
        narrow = {"grad_reduce_in_fp32": False}
        self.all_pass(
            replace(ONE, optimizer={"optimizer": "sgd"}),
            replace(TP, model={"qk_layernorm": True, "num_query_groups": 2}),
            replace(SHARDED, model=recompute | {"recompute_num_layers": 1}),
            replace(SHARDED, frozen="embedding|fc1", ddp={"average_in_collective": True}),
            replace(SHARDED, ddp=narrow, optimizer={"decoupled_weight_decay": False}),
            replace(
                SHARDED, ddp=OVERLAPS | narrow | {"reduce_scatter_with_fp32_accumulation": True}
            ),
            replace(PP, instances=1, optimizer={"decoupled_lr": 3e-3, "decoupled_min_lr": 1e-4}),
            replace(FROZEN_STAGE, instances=1, model=PER_TOKEN.model),
            replace(
                OFFLOADED,
                optimizer=OFFLOADED.optimizer | {"overlap_cpu_optimizer_d2h_h2d": True},
                resumes_at=3,
            ),
        )

    def test_combined_layouts(self):
        wide = {"hidden_size": 256, "num_layers": 1}  # so that the tensors are sampled
        gathering = {"moe_token_dispatcher_type": "allgather"}
        early = OVERLAPPED.optimizer | {"overlap_param_gather_with_optimizer_step": True}
        self.all_pass(
            replace(SHARDED, ranks=4, tp=2, model=SEQUENCE | GATED | wide),
            replace(SHARDED_HALF, ranks=4, tp=2, pp=2, tied=True, model=SEQUENCE),
            replace(OVERLAPPED, ranks=4, pp=2, virtual=2, tied=True, optimizer=early),
            replace(SHARDED, ranks=4, tp=2, ep=2, model=SEQUENCE | GATED | EXPERTS | gathering),
            replace(EP, ranks=4, instances=2),
            replace(EP, tp=2, etp=1, model=SEQUENCE | EXPERTS),
        )

    def test_skips(self):
        overflowing = {"initial_loss_scale": 2.0**20, "loss_scale_window": 2}
        for job in (
            replace(HALF, steps=8, optimizer=overflowing),
            replace(SHARDED_HALF, steps=8, optimizer=overflowing),
            Job(steps=8, optimizer={"grad_norm_skip_threshold": 0.9}),
        ):
            with self.subTest(job=job):
                self.assertGreater(self.passes(self.watched(job))["metrics"]["skipped_steps"], 0)

    def test_a_norm_without_clipping_is_checked(self):
        job = replace(TP, model={"hidden_size": 256, "num_layers": 1}, optimizer={"clip_grad": 0})
        self.assertIn("gradient norm", self.checked(self.watched(job))["checked"])
        broken = self.watched(replace(job, bug="counts_replicas_in_norm"))
        self.assertIn("counted once for each rank", self.failure(broken, "grad_norm")["cause"])

    def test_what_cannot_be_followed_is_not_checked(self):
        for job, words in (
            (replace(PP, model={"gradient_accumulation_fusion": True}), "a fused kernel"),
            (replace(SHARDED, optimizer={"embedding_min_norm": 0.1}), "embedding_min_norm"),
            (replace(SHARDED, optimizer={"dsa_indexer_clip_grad": 1.0}), "a norm of their own"),
        ):
            with self.subTest(job=job):
                self.assertIn(words, str(self.checked(self.watched(job))["not_checked"]))

    def test_weights_are_checked_although_their_gradients_are_not(self):
        job = replace(
            SHARDED, model={"gradient_accumulation_fusion": True}, frozen="embedding|norm|bias"
        )
        self.assertIn("the model's weights", self.checked(self.watched(job))["checked"])
        self.catches(job, "never_gathers", "model", "never gathers it")

    def test_a_restart_from_a_distributed_checkpoint(self):
        for bug in (None, "resumes_without_state"):
            checkpoint = self.folder / f"checkpoint-{bug}"
            checkpoint.mkdir()
            job = replace(SHARDED, checkpoint=str(checkpoint))
            trace = self.watched(replace(job, bug=bug), self.watched(job))
            if bug:
                self.assertRegex(self.failure(trace, "resume")["cause"], "exp_avg of .* is zero")
            else:
                self.passes(trace, "1 restart")

    def test_no_bit_changes(self):
        job = replace(OVERLAPPED, model=PER_TOKEN.model)
        plain = megatron_jobs.run(job, self.folder / "plain")
        for run in (self.watched, self.recorded):
            run(job)
            torch.testing.assert_close(self.weights, plain, rtol=0, atol=0)

    def test_the_command(self):
        job = json.dumps({"ranks": 2, "tp": 2, "dtype": "bf16"})
        done = self.optbench("watch", "--", sys.executable, megatron_jobs.__file__, job)
        self.assertRegex(done.stdout + done.stderr, "Checked: update, gradients")


class LogicalTensors(MegatronTest):
    def test_each_layout_has_the_names_of_one_rank(self):
        model = EXPERTS | {"num_layers": 4}
        whole = first_step_of(self.watched(Job(tied=True, model=model)), "grad").keys()
        self.assertIn("decoder.layers.3.mlp.experts.local_experts.3.linear_fc1.weight", whole)
        split = Job(ranks=4, pp=2, virtual=2, ep=2, tied=True, model=model)
        self.assertEqual(first_step_of(self.watched(split), "grad").keys(), whole)

    def test_shards_line_up_with_one_rank(self):
        """Megatron initialises a weight whole and splits it, so only the right shards agree."""
        model = GATED | {"num_query_groups": 2}
        whole = self.watched(Job(model=model))
        for job in (Job(ranks=2, tp=2), Job(ranks=4, tp=2, instances=1)):
            with self.subTest(job=job):
                split = self.watched(replace(job, model=model))
                for kind in ("before/param", "grad"):
                    found, expected = first_step_of(split, kind), first_step_of(whole, kind)
                    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-7)
                self.assertIn("EQUIVALENT", self.optbench("diff", whole, split).stdout)


class Defects(MegatronTest):
    """Megatron's own, which docs/reference/findings.md lists."""

    def test_a_chains_loss_scales_part(self):
        job = replace(EP, dtype="fp16")
        self.passes(self.watched(job))
        parted = self.watched(replace(job, optimizer={"initial_loss_scale": 2.0**19}))
        self.assertRegex(self.failure(parted, "gradient")["cause"], "experts.* gets 0.5 times")

    def test_biases_of_different_experts_are_summed(self):
        job = replace(EP, model={"num_moe_experts": 4})
        self.passes(self.watched(job))
        summed = self.watched(replace(job, tp=2, etp=1, model=job.model | SEQUENCE))
        self.assertRegex(self.failure(summed, "gradient")["cause"], "experts.*linear_fc2.bias")

    def test_a_load_leaves_all_tensors_one_count(self):
        self.catches(RESUMED[1], "shares_one_count", "step", "update 3 behaves as step")

    def test_the_reproducer(self):
        shown = self.finish([sys.executable, ROOT / "examples/defects/megatron_core.py"], 0).stdout
        for words in ("unscaled to [1.0, 0.5]", "is given [1.0, 1.0]", "the count is 6"):
            self.assertIn(words, shown)


if __name__ == "__main__":
    unittest.main()
