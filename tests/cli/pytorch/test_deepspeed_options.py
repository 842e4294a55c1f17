"""DeepSpeed's stages and options, honest and with planted bugs. Its own Adams are compiled."""

import re
import sys

import deepspeed
import deepspeed_jobs as jobs
import optbench
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.pipe import PipelineModule
from deepspeed_jobs import OFFLOAD, Job, at_step, wrap
from deepspeed_trainer_jobs import accelerated, hugging_face_trainer
from harness import ROOT
from optbench.trace_file import SavedStep
from torch import nn
from watched_jobs import WatchTest, run_forked

CHECKED = ("update", "gradient norm", "clipping", "the trainer's configuration")
WARM_UP = {"type": "WarmupLR", "params": {"warmup_num_steps": 9, "warmup_type": "linear"}}


class EngineTest(WatchTest):
    def watch(self, job, folder=None):
        return self.watched(job, ranks=2, folder=folder)

    def record(self, job, *arguments):
        folder = self.folder / f"trace-{len(list(self.folder.iterdir()))}"
        run_forked(lambda: job.recorded(folder, *arguments), ranks=2)
        return folder

    def all_pass(self, *honest):
        for job in honest:
            with self.subTest(job=job):
                weights = ["the model's weights"] if job.stage or job.precision != "fp32" else []
                self.passes(self.watch(job), *CHECKED, *weights)


class Honest(EngineTest):
    def test_each_stage_in_each_precision(self):
        self.all_pass(*(Job(stage, kind) for stage in range(4) for kind in ("fp32", "bf16")))
        self.all_pass(*(Job(stage, "bf16, fp32 sums") for stage in (1, 2, 3)))

    def test_an_overflow_on_one_rank_is_a_skip_on_both(self):
        for stage in range(4):
            folder = self.watch(Job(stage, "fp16", overflows=(2,), before=jobs.mend_stage_0))
            self.passes(folder, *CHECKED)
            log = (folder / "log-001.rank-0.jsonl").read_text()
            self.assertIn('{"step": 2, "skipped": true}\n{"step": 3, "loss_scale": 128', log)

    def test_its_own_adams_and_offload(self):
        self.all_pass(*(Job(stage, "bf16", torch_adam=False) for stage in (0, 2, 3)))
        self.all_pass(
            Job(1, "bf16", OFFLOAD, torch_adam=False),
            Job(2, "fp16", OFFLOAD, torch_adam=False, overflows=(2,)),
            Job(3, "fp16", OFFLOAD, torch_adam=False, overflows=(2,)),
            Job(3, "bf16", OFFLOAD | {"offload_param": {"device": "cpu"}}, torch_adam=False),
        )

    def test_options_that_change_the_layout_or_the_reduction(self):
        autocast = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
        narrow = {"enabled": True, "bf16_master_weights_and_grads": True}
        self.all_pass(
            Job(2, "bf16", {"round_robin_gradients": True, "parameter_alignment": True}),
            Job(2, "bf16", {"contiguous_gradients": False, "overlap_comm": True}),
            Job(3, "bf16", {"zero_hpz_partition_size": 2}),
            Job(2, config={"gradient_allreduce_op": "sum"}),
            Job(0, config={"communication_data_type": "bf16", "gradient_predivide_factor": 4.0}),
            Job(2, config={"bf16": narrow | {"bf16_optimizer_states": True}}),
            Job(2, config=autocast),
            Job(3, config=autocast),
        )

    def test_a_job_that_also_clips_by_hand(self):
        def clip_then(step, engine, options):
            nn.utils.clip_grad_norm_(engine.parameters(), 0.1)
            step(options)

        def clip_first(engine):
            wrap(engine, "_take_model_step", lambda step, kw: clip_then(step, engine, kw))

        self.all_pass(Job(0, before=clip_first))

    def test_the_ranks_spans_make_up_each_trained_tensor_under_its_name(self):
        model = jobs.Network()
        shapes = {name: list(p.shape) for name, p in model.named_parameters() if p.requires_grad}
        for job in (Job(2, zero={"parameter_alignment": True}), Job(3)):
            ends = dict.fromkeys(shapes, 0)
            folder = self.watched(job, ranks=3)
            self.passes(folder)
            for path in sorted(folder.glob("step-000001.*")):
                for name, entry in SavedStep(path).value("tensors", {}).items():
                    self.assertEqual((entry["shape"], entry["span"][0]), (shapes[name], ends[name]))
                    ends[name] = entry["span"][1]
            self.assertEqual(ends, {name: model.get_parameter(name).numel() for name in shapes})

    def test_record_takes_the_engine_its_optimizer_or_the_one_inside(self):
        for stage in (2, 3):
            for target in (lambda e: e, lambda e: e.optimizer, lambda e: e.optimizer.optimizer):
                self.passes(self.record(Job(stage, "bf16"), target), *CHECKED)
        self.passes(self.record(Job(0), lambda engine: engine.optimizer), *CHECKED)

    def test_the_recorder_changes_no_bit(self):
        def final_bits(job, is_watched):
            def save(engine):
                masters = map(deepspeed.utils.safe_get_full_fp32_param, engine.parameters())
                bits = [
                    master.view(torch.int32).tolist() for master in masters if master is not None
                ]
                (self.folder / f"bits-{dist.get_rank()}").write_text(repr(bits))

            saving = job.but(after=at_step(job.steps, save))
            self.passes(self.watch(saving)) if is_watched else run_forked(saving, ranks=2)
            return (self.folder / "bits-0").read_text()

        trained = {"groups": lambda model: model.requires_grad_().parameters()}
        for job in (
            Job(2, "bf16", **trained),
            Job(3, "bf16", OFFLOAD, torch_adam=False, **trained),
        ):
            self.assertGreater(len(bits := final_bits(job, False)), 10000)
            self.assertEqual(final_bits(job, True), bits)

    def test_the_command_watches_an_unchanged_job(self):
        rank = f"{sys.executable} {jobs.__file__} 3 $rank {self.folder}/meeting"
        done = self.optbench("watch", "--", "sh", "-c", f"for rank in 0 1; do {rank} & done; wait")
        self.assertIn("DeepSpeedZeroOptimizer_Stage3", done.stdout)
        self.assertIn("the model's weights", " ".join(done.stdout.split()))


class Planted(EngineTest):
    def caught(self, bug, stages, check, words, precision="bf16", **options):
        for stage in stages:
            job = Job(stage, precision if stage else "fp32", **options)
            with self.subTest(stage=stage):
                self.passes(self.watch(job))
                self.fails(self.watch(job.but(before=bug)), check, words)
                self.fails(self.record(job.but(before=bug)), check, words)

    def test_a_lost_microbatch(self):
        self.caught(jobs.lose_a_pass, (0, 1, 2, 3), "gradient", "pass 1 of 2 is missing")

    def test_no_reduction(self):
        self.caught(jobs.skip_the_reduction, (0, 1, 2, 3), "gradient", "rank 1 was not reduced")

    def test_a_sum_in_place_of_the_mean(self):
        self.caught(jobs.sum_over_ranks, (0, 1, 2, 3), "gradient", "summed over ranks, not aver")

    def test_no_clipping(self):
        self.caught(jobs.skip_the_clipping, (0, 1, 2, 3), "grad_norm", "gradient_clipping is 0.05")

    def test_a_local_norm(self):
        self.caught(jobs.keep_the_norm_local, (1, 2, 3), "grad_norm", "not summed over ranks")

    def test_no_gather(self):
        self.caught(jobs.skip_the_gather, (1, 2), "model", "never gathers it")
        self.caught(jobs.skip_the_gather, (1,), "model", "never gathers it", "bf16, fp32 sums")

    def test_a_group_that_is_never_stepped(self):
        self.caught(jobs.skip_a_group, (1, 2, 3), "gradient", "does not reach the optimizer")

    def test_a_stale_partition(self):
        self.caught(jobs.leave_a_partition_stale, (3,), "step", "never copied to the parameter")

    def test_a_loss_scale_that_stays_in_the_gradient(self):
        words = "the loss scale of 256 is never divided out"
        self.caught(jobs.never_unscale, (1, 2, 3), "gradient", words, "fp16", clipping=0)

    def test_weights_that_are_set_behind_the_masters(self):
        def double(engine):
            engine.module.body[0].weight.data.mul_(2)

        self.caught(double, (2,), "resume", "not the cast of its master")

    def test_settings_that_are_not_the_configurations(self):
        for key, value in {"lr": 1e-3, "betas": (0.8, 0.9), "eps": 1e-8, "weight_decay": 0}.items():

            def overwrite(engine, key=key, value=value):
                for group in engine.optimizer.param_groups:
                    group[key] = value

            self.caught(overwrite, (2,), "settings", "and the step has")

    def test_a_tensor_that_the_optimizer_lacks(self):
        def most(model):
            return [p for name, p in model.named_parameters() if name != "body.0.weight"]

        for stage in (2, 3):
            self.passes(self.watch(job := Job(stage, "bf16", groups=nn.Module.parameters)))
            for folder in (self.watch(job.but(groups=most)), self.record(job.but(groups=most))):
                self.fails(folder, "movement", "body.0.weight gets gradients and has not changed")


class Checkpoints(EngineTest):
    def resumed(self, job, run, **options):
        """The first launch runs on past its checkpoint."""
        trace = self.folder / f"trace-{len(list(self.folder.iterdir()))}"
        saved = f"{trace}-checkpoint"
        first = job.but(steps=5, after=at_step(4, lambda engine: engine.save_checkpoint(saved)))
        for launch in (first, job.but(before=lambda e: e.load_checkpoint(saved, **options))):
            run(launch, trace)
        return trace

    def test_a_restart_needs_the_optimizers_state(self):
        def recorded(job, folder):
            run_forked(lambda: job.recorded(folder), ranks=2)

        for stage, precision in ((0, "fp32"), (1, "bf16, fp32 sums"), (2, "bf16"), (3, "fp16")):
            job = Job(stage, precision, config={"scheduler": WARM_UP})
            for run in (self.watch, recorded):
                with self.subTest(stage=stage, run=run):
                    self.passes(self.resumed(job, run), "1 restart")
                    lost = self.resumed(job, run, load_optimizer_states=False)
                    self.fails(lost, "resume", "goes on from step 4, but exp_avg of")

    def test_the_masters_that_stage_0_leaves_behind_without_the_optimizers_state(self):
        self.passes(self.resumed(Job(0, "bf16"), self.watch), "1 restart")
        lost = self.resumed(Job(0, "bf16"), self.watch, load_optimizer_states=False)
        self.fails(lost, "resume", "not the cast of its master")

    def test_a_restart_needs_its_schedule(self):
        job = Job(2, config={"scheduler": WARM_UP})
        self.passes(self.resumed(job, self.watch), "1 restart")
        self.fails(self.resumed(job, self.watch, load_lr_scheduler_states=False), "resume", "lr")

    def test_a_load_within_a_launch_is_seen_even_if_it_is_of_the_module_alone(self):
        def rolled_back(steps, **options):
            saved, done = f"{self.folder}/checkpoint", []

            def after(engine):
                done.append(None)
                if len(done) == 2:
                    engine.save_checkpoint(saved)
                if len(done) == 4:
                    engine.load_checkpoint(saved, **options)

            return self.watch(Job(2, "bf16", steps=steps, after=after))

        self.passes(rolled_back(6), "1 restart")
        self.fails(rolled_back(6, load_module_only=True), "resume", "the load before step 5")
        # No step follows this one, as when a job ends by loading its best weights.
        self.passes(rolled_back(4, load_module_only=True))


class Trainers(EngineTest):
    def test_hugging_face_trains_and_resumes(self):
        for stage in (2, 3):
            output = f"{self.folder}/output-{stage}"

            def train(checkpoint=None, stage=stage, output=output):
                hugging_face_trainer(stage, output).train(checkpoint)

            folder = self.watched(train, ranks=2)
            self.watched(train, f"{output}/checkpoint-3", ranks=2, folder=folder)
            self.passes(folder, *CHECKED, "the model's weights", "1 restart")

    def test_a_trainers_limit_must_reach_the_engine(self):
        def recorded(clipping, folder):
            trainer = hugging_face_trainer(2, f"{self.folder}/output", clipping)
            with optbench.record(trainer, folder):
                trainer.train()

        run_forked(lambda: recorded("auto", self.folder / "honest"), ranks=2)
        self.passes(self.folder / "honest", *CHECKED)
        run_forked(lambda: recorded(None, self.folder / "lost"), ranks=2)
        self.fails(self.folder / "lost", "settings", "it is 0.5, and the step has 1")

    def test_accelerate(self):
        job, folder = Job(2, "bf16"), self.folder / "recorded"
        run_forked(lambda: accelerated(job, lambda *both: optbench.record(*both, folder)), ranks=2)
        self.passes(folder, "clipping", "the model's weights")
        broken = self.watched(accelerated, job.but(before=jobs.lose_a_pass), ranks=2)
        self.fails(broken, "gradient", "pass 1 of 2 is missing")


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(23, 8)
        self.experts = MoE(8, nn.Linear(8, 8), num_experts=2, ep_size=1)

    def forward(self, tokens):
        return self.experts(self.embed(tokens))[0].square().mean()


def pipeline():
    jobs.join_ranks()
    deepspeed.init_distributed("gloo")
    model = PipelineModule([nn.Linear(4, 4), nn.Linear(4, 4)], 1, loss_fn=nn.functional.mse_loss)
    config = Job(1).configuration()
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    engine.train_batch(iter([(torch.randn(4, 4), torch.randn(4, 4))] * 2))


class NotFollowed(EngineTest):
    def has_no_verdict(self, folder, words):
        (case,) = self.cases(folder, status=3)
        self.assertIn(words, case["reason"])

    def test_experts_and_a_pipeline_have_no_verdict(self):
        job = Job(0, model=Experts, groups=nn.Module.parameters)
        for folder in (self.watch(job), self.record(job)):
            self.has_no_verdict(folder, "cannot follow DeepSpeed's mixture of experts")
        self.has_no_verdict(self.watch(pipeline), "cannot follow DeepSpeed's pipeline engine")

    def test_another_rule_is_judged_if_it_is_known_and_else_only_its_job_is(self):
        def watched(rule):
            optimizer = {"type": rule, "params": {"lr": 0.01}}
            config = {"optimizer": optimizer, "zero_allow_untested_optimizer": True}
            return self.watch(Job(2, "bf16", config=config))

        self.passes(watched("RMSprop"), "update")
        (case,) = self.cases(watched("Rprop"), status=3)
        self.assertIn("the update was not checked", case["reason"])
        self.assertIn("gradients", case["checked"])
        (case,) = self.cases(watched("Adafactor"), status=3)
        self.assertIn("Adafactor sees DeepSpeed's masters", case["reason"])

    def test_passes_that_are_rounded_to_both_16_bit_formats_are_not_checked(self):
        case = self.checked(self.watch(Job(2, "bf16", config={"communication_data_type": "fp16"})))
        self.assertIn(
            "gradients (DeepSpeed rounds them to both fp16 and bf16)", case["not_checked"]
        )


class Defects(EngineTest):
    """DeepSpeed's own. Each twin differs by the one option that brings the defect out."""

    def test_the_loss_that_stage_0_never_scales(self):
        for torch_adam in (True, False):
            job = Job(0, "fp16", torch_adam=torch_adam)
            self.passes(self.watch(job.but(before=jobs.mend_stage_0)))
            self.fails(self.watch(job), "gradient", "not multiplied by the loss scale of 256")

    def test_the_step_at_which_the_loss_scale_grows(self):
        def job(stage, window):
            fp16 = {"enabled": True, "initial_scale_power": 8, "loss_scale_window": window}
            return Job(stage, clipping=0, steps=5, config={"fp16": fp16}, before=jobs.mend_stage_0)

        for stage in range(4):
            self.passes(self.watch(job(stage, 100)))
            words = "the next step's loss scale, 512, and not by its own, 256"
            self.fails(self.watch(job(stage, 3)), "gradient", words)

    def test_clipping_under_fp16_autocast(self):
        job = Job(2, config={"torch_autocast": {"enabled": True, "dtype": "float16"}})
        self.passes(self.watch(job.but(stage=0)), "clipping")
        self.fails(self.watch(job), "grad_norm", "clipped while still scaled")

    def test_the_step_within_initialize(self):
        coupled = {"lr": 0.01, "weight_decay": 0.01, "adam_w_mode": False, "torch_adam": True}
        job = Job(0, "bf16", config={"optimizer": {"type": "Adam", "params": coupled}})
        self.passes(self.watch(job.but(stage=1)))
        self.fails(self.watch(job), "resume", "not the cast of its master")

    def test_the_reproducers_show_each_without_optbench(self):
        done = self.finish([sys.executable, ROOT / "examples/defects/deepspeed_engine.py"], 0)
        pairs = re.findall(r"expected (\S+), got (\S+)", done.stdout)
        self.assertEqual(len(pairs), 9)
        for expected, actual in pairs:
            self.assertGreater(abs(float(actual) / float(expected) - 1), 0.1)


class Wide(nn.Module):
    """Its gradient is so long that PyTorch's fp32 norm of it is inexact on a CPU."""

    def __init__(self, tensors):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(2**24 // tensors) for _ in range(tensors))

    def forward(self, _tokens):
        # Most squares are lost against a sum that has taken in the first few.
        slope = torch.full((2**24,), 2**-14)
        slope[:64] = 2**-2
        return (torch.cat(list(self.weights)).float() * slope).sum()


class LongGradients(EngineTest):
    JOB = Job(2, passes=1, steps=1, groups=nn.Module.parameters)

    def test_zero_gets_no_allowance_since_its_norm_is_exact(self):
        def shrink(engine):
            wrap(engine.optimizer, "scaled_global_norm", lambda norm: norm() * 0.995)

        job = self.JOB.but(model=lambda: Wide(1), zero={"reduce_bucket_size": 2**24})
        self.passes(self.watched(job), *CHECKED)
        self.failure(self.watched(job.but(before=shrink)), "grad_norm")

    def test_stage_0s_norm_of_a_flat_group_passes(self):
        job = self.JOB.but(stage=0, precision="fp16", torch_adam=False, before=jobs.mend_stage_0)
        (case,) = self.passes(self.watched(job.but(model=lambda: Wide(256))), *CHECKED)
        self.assertIn("PyTorch's norm", " ".join(case["notes"]))
