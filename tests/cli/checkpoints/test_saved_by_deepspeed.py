"""DeepSpeed's checkpoints, written by an engine on two CPU ranks."""

import contextlib
import functools
import io
import sys
from unittest import mock

from deepspeed_jobs import Job

# isort: split
import torch
import torch.distributed as dist
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from reader_harness import ReaderTest, Reading, edited
from watched_jobs import run_forked

NAME = "body.0.weight"


def engine_state(engine):
    """By DeepSpeed's own ways of gathering a parameter's state."""
    found = {}
    # Stages 1 and 2 link parameters to their state too early, when only one group has any.
    if hasattr(engine.optimizer, "_hp_optimizer_states_linked"):
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    for name, param in engine.module.named_parameters():
        if param.requires_grad:
            own = {
                key: safe_get_full_optimizer_state(param, key) for key in ("exp_avg", "exp_avg_sq")
            }
            steps = engine.global_steps - engine.skipped_steps
            found[name] = own | {"master": safe_get_full_fp32_param(param), "step": steps}
        if engine.zero_optimization_stage() < 3:
            found[name] = found.get(name, {}) | {"param": param.detach().float()}
    return found


def save(job, folder, gather=engine_state):
    job.train(engine := job.engine())
    engine.save_checkpoint(folder)
    live = gather(engine)
    if dist.get_rank() == 0:
        torch.save(live, folder.with_suffix(".live"))


def convert(source, target):
    arguments = ["", "--input_folder", str(source), "--output_folder", str(target)]
    arguments += ["--num_extract_workers", "1", "--num_merge_workers", "1"]
    quiet = io.StringIO()
    with (
        mock.patch.object(sys, "argv", arguments),
        contextlib.redirect_stdout(quiet),
        contextlib.redirect_stderr(quiet),
    ):
        ds_to_universal.main(ds_to_universal.parse_arguments())


class DeepSpeedTest(ReaderTest):
    def saved(self, job, ranks=2, **options):
        folder = self.folder / f"job-{len(list(self.folder.iterdir()))}"
        run_forked(functools.partial(save, job.but(steps=6), folder, **options), ranks=ranks)
        return folder, torch.load(folder.with_suffix(".live"))

    def universal(self, place):
        target = self.folder / f"universal-{place.name}" / "global_step6"
        run_forked(functools.partial(convert, place / "global_step6", target))
        return target.parent

    def reads_as_live(self, job, ranks=2):
        place, live = self.saved(job, ranks)
        self.assert_holds(self.read_whole(place), live | self.frozen(job))
        return place, live

    def frozen(self, job):
        dtype = {"fp32": torch.float32, "fp16": torch.float16}.get(job.precision, torch.bfloat16)
        return {"body.2.bias": {"param": job.model().body[2].bias.to(dtype).float()}}


class Zero(DeepSpeedTest):
    def test_stages_1_and_3_pass_whole_and_fail_spoilt(self):
        for stage in (1, 3):
            with self.subTest(stage=stage):
                place, live = self.reads_as_live(Job(stage, "bf16"))
                self.passes_whole_and_fails_spoilt(place, NAME, live[NAME])
                self.fails_without(place, "*optim_states.pt", "rank 1 left no file")
                self.fails_without(place, "*model_states.pt", "model")
                self.runs_no_code(place, "*.pt")
                copy = self.copy_of(place)
                for path in copy.rglob("*model_states.pt"):
                    with edited(path) as saved:
                        saved["global_steps"] += 1
                self.assertIn("counts of steps disagree", self.judged("check", copy, status=1))
                universal = self.universal(place)
                self.judged("diff", place, universal)
                self.passes_whole_and_fails_spoilt(universal, NAME, live[NAME])
                self.fails_without(universal, "exp_avg_sq.pt", "has no exp_avg_sq")

    def test_stage_2_in_fp16_with_a_skipped_step(self):
        place, _ = self.reads_as_live(Job(2, "fp16", overflows=(2,)))
        self.judged("check", place)
        copy = self.copy_of(place)
        with edited(next(copy.rglob("*model_states.pt"))) as saved:
            saved["module"][NAME][3, 4] += 0.01
        self.assertIn("not its master's cast", self.judged("check", copy, status=1))
        copy = self.copy_of(place)
        with edited(max(copy.rglob("*optim_states.pt"))) as saved:
            saved["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["step"] -= 2
        self.assertIn("not of one save", self.judged("check", copy, status=1))
        (copy / "latest").write_text("../elsewhere")
        self.assertIn("no path inside", Reading(copy).refusal)
        self.survives_mutations(place, "*", 100)
