"""Megatron Core's distributed checkpoints, written by CPU ranks."""

import argparse
import dataclasses
import math
import re
from unittest import mock

import megatron_jobs
from megatron_jobs import Job

# isort: split
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.transformer.enums import AttnBackend
from reader_harness import ReaderTest, Trap, overwrite

NAME = "decoder.layers.1.mlp.linear_fc2.weight"
# A width of 24 leaves a gap after each norm and bias, and ranks' shares begin within parameters.
MODEL = {"hidden_size": 24, "gated_linear_unit": True}
STEPS = 6


def poisoned_empty(*args, plain=torch.empty, **kwargs):
    values = plain(*args, **kwargs)
    return values.fill_(math.nan) if values.is_floating_point() else values


def save(trainer, folder, kind, iteration=STEPS, **arguments):
    """With the keys that megatron.training saves."""
    (chunk,) = trainer.chunks
    metadata = {"distrib_optim_sharding_type": kind, "chained_optim_avoid_prefix": True}
    arguments |= {"train_iters": 20, "clip_grad": 0.3, "attention_backend": AttnBackend.auto}
    state = {"args": argparse.Namespace(**arguments), "iteration": iteration}
    state["model"] = chunk.module.sharded_state_dict()
    with mock.patch.object(torch, "empty", poisoned_empty):
        state["optimizer"] = trainer.optimizer.sharded_state_dict(state, metadata=metadata)
    state["opt_param_scheduler"] = trainer.scheduler.state_dict()
    (place := folder / f"iter_{iteration:07}").mkdir(parents=True, exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(state, str(place))
    (folder / "latest_checkpointed_iteration.txt").write_text(str(iteration))


def live_state(trainer):
    """Without model parallelism. The ranks' shares of each parameter are added up."""
    (chunk,), found = trainer.chunks, {}
    (member,) = trainer.optimizer.chained_optimizers
    saved = {
        id(entry.data): entry.key
        for entry in chunk.module.sharded_state_dict().values()
        if "extra_state" not in entry.key
    }
    for name, param in chunk.named_parameters():
        own = {key: torch.zeros(param.numel()) for key in ("param", "exp_avg", "exp_avg_sq")}
        if not trainer.job.instances:
            main = getattr(param, "main_param", param)
            own = member.optimizer.state[main] | {"param": main.detach()}
        elif param in member.model_param_group_index_map:
            share = member._get_model_param_range_map(param)["param"]
            for key, values in own.items():
                values[share.start : share.end] = member._get_main_param_and_optimizer_states(
                    param
                )[key].detach()
        for values in own.values() if trainer.job.instances else ():
            dist.all_reduce(values)
        layer = re.search(r"layers\.(\d+\.)", name)
        key = saved[id(param)].replace("layers.", f"layers.{layer[1]}" if layer else "")
        found[key] = {slot: own[slot].view(param.shape) for slot in ("exp_avg", "exp_avg_sq")}
        found[key] |= {"master": own["param"].view(param.shape), "param": param.detach().float()}
        found[key]["step"] = STEPS
    return found


class MegatronTest(ReaderTest):
    def saved(self, job, *kinds, gather=None, more=lambda _trainer, _folder: None):
        folder = self.folder / f"job-{len(list(self.folder.iterdir()))}"

        def after_the_last_step(trainer):
            def step(number, plain=trainer.step):
                plain(number)
                if number == STEPS:
                    for kind in kinds:
                        save(trainer, folder / kind, kind)
                    more(trainer, folder)
                    torch.save(gather and gather(trainer), folder / f"live-{dist.get_rank()}")

            trainer.step = step

        job = dataclasses.replace(job, steps=STEPS, model=MODEL | job.model)
        megatron_jobs.run(job, folder, after_the_last_step)
        return folder, torch.load(folder / "live-0")

    def buckets_read_as_the_named_type(self, job):
        folder, _ = self.saved(job, "dp_reshardable", "fully_reshardable")
        places = folder / "dp_reshardable", folder / "fully_reshardable"
        self.assert_holds(self.read_whole(places[0]), self.read_whole(places[1]).state())
        self.judged("check", *places)
        self.judged("diff", *places)


class Megatron(MegatronTest):
    def test_the_distributed_optimizer(self):
        def more(trainer, folder):
            save(trainer, folder / "late", "dp_reshardable", 600)
            save(trainer, folder / "trap", "dp_reshardable", trap=Trap(folder / "ran"))

        job = Job(
            2, instances=1, dtype="bf16", ddp={"bucket_size": 3000, "overlap_grad_reduce": True}
        )
        kinds = ("dp_reshardable", "fully_reshardable", "dp_zero_gather_scatter")
        folder, live = self.saved(job, *kinds, gather=live_state, more=more)
        for kind in kinds[:2]:
            with self.subTest(kind):
                reading = self.read_whole(folder / kind)
                self.assert_holds(reading, live)
                groups = reading.index["groups"]
                decays = {
                    len(t["shape"]): groups[t["group"]]["values"]["weight_decay"]
                    for t in reading.tensors.values()
                }
                self.assertEqual(decays, {1: 0, 2: 0.1})
                self.passes_whole_and_fails_spoilt(folder / kind, NAME, live[NAME])
                self.fails_without(folder / kind, "__0_0.distcp", "which is not there")
        self.passes_whole_and_fails_spoilt(folder / kinds[2], "buffer 0 #0", live[NAME])
        self.judged("diff", folder / kinds[0], folder / kinds[1])
        self.assertIn("iteration is 600", self.judged("check", folder / "late", status=1))
        # Megatron's save has sent the pickle from rank to rank, and so run it.
        (folder / "ran").rmdir()
        self.assert_holds(self.read(folder / "trap"), live)
        self.assertFalse((folder / "ran").exists())
        self.survives_mutations(folder / kinds[0], ".metadata", 30)

        # A master that is wrong where it is looked up has no name, and must not pass.
        master = live[NAME]["master"].flatten()
        for at, status, words in ((500, 1, "not its master's cast"), (1, 3, "may be stale")):
            overwrite(copy := self.copy_of(folder / kinds[0]), master[at], master[at] + 0.1)
            self.assertIn(words, self.judged("check", copy, status=status))

    def test_no_distributed_optimizer(self):
        folder, live = self.saved(Job(1, dtype="bf16"), "none", gather=live_state)
        self.assert_holds(self.read_whole(folder / "none"), live)
        self.passes_whole_and_fails_spoilt(folder / "none", NAME, live[NAME])

    def test_tensor_parallel_shards(self):
        self.buckets_read_as_the_named_type(Job(2, tp=2, instances=1))
