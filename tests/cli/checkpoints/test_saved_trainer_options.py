"""What Trainer and Lightning save under FSDP2, and a Trainer's LoRA."""

import functools
import types

import peft
import test_saved_by_trainers as trainers
import torch
import torch.distributed as dist
import trainer_jobs
from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils import save_fsdp_model, save_fsdp_optimizer
from lightning.pytorch.strategies import ModelParallelStrategy
from reader_harness import ReaderTest, live_state
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from watched_jobs import run_forked


def keep_live(model, optimizer, folder):
    live = live_state(model, optimizer, lambda tensor: tensor.full_tensor())
    if dist.get_rank() == 0:
        torch.save(live, folder / "live")


def accelerate_job(folder, form):
    """Accelerate turns FSDP on only for GPUs, so its functions for saving are called directly."""
    model = fully_shard(trainer_jobs.llama(), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    for tokens in torch.randint(64, (6, 2, 8)):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=form)
    ranks = types.SimpleNamespace(num_processes=2, process_index=dist.get_rank())
    trainer_jobs.accelerate.PartialState(cpu=True)
    save_fsdp_model(plugin, ranks, model, folder / form)
    save_fsdp_optimizer(plugin, ranks, optimizer, model, folder / form)
    keep_live(model, optimizer, folder)


class Sharded(trainer_jobs.Module):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def lightning_job(folder):
    kept, strategy = [], ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    trainer_jobs.fit(
        Sharded,
        6,
        None,
        folder / "last.ckpt",
        kept.append,
        strategy=strategy,
        gradient_clip_val=None,
    )
    keep_live(kept[0].lightning_module, kept[0].optimizers[0], folder)


class Options(ReaderTest):
    def test_a_trainers_folder_under_fsdp2(self):
        for form in ("FULL_STATE_DICT", "SHARDED_STATE_DICT"):
            with self.subTest(form):
                run_forked(functools.partial(accelerate_job, self.folder, form), ranks=2)
                place, live = self.folder / form, torch.load(self.folder / "live")
                self.assert_holds(self.read_whole(place), live)
                state = trainer_jobs.transformers.TrainerState(global_step=6)
                state.save_to_json(place / "trainer_state.json")
                torch.save({"lr_lambdas": [None], "last_epoch": 6}, place / "scheduler.pt")
                self.assert_holds(self.read_whole(place), live)
                self.passes_whole_and_fails_spoilt(place, "lm_head.weight", live["lm_head.weight"])

    def test_lightnings_sharded_folder(self):
        run_forked(functools.partial(lightning_job, self.folder), ranks=2)
        place, live = self.folder / "last.ckpt", torch.load(self.folder / "live")
        reading = self.read_whole(place)
        self.assert_holds(reading, live)
        self.assertEqual([count["value"] for count in reading.index["counts"]], [6, 6, 6])
        self.passes_whole_and_fails_spoilt(place, "net.0.weight", live["net.0.weight"])
        self.runs_no_code(place, "meta.pt")

    def test_lora_has_names_once_the_base_models_configuration_is_there(self):
        def adapted():
            settings = {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["norm"]}
            model = trainer_jobs.llama()
            model.save_pretrained(self.folder / "base")
            return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))

        live = trainers.trainer_state(self.folder / "out", make_model=adapted)
        place = self.folder / "out/checkpoint-6"
        self.assertIn("base model's config.json", "".join(self.read(place).index["notes"]))
        self.judged("check", place)
        (self.folder / "base/config.json").rename(place / "config.json")
        trained = {name: own for name, own in live.items() if "step" in own}
        self.assert_holds(self.read_whole(place), trained)
        self.judged("check", place)
