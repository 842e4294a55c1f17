"""Checkpoints of Hugging Face's Trainer, Accelerate and Lightning."""

import json
import math
import os
import shutil

import accelerate
import torch
import trainer_jobs
import transformers
from lightning.pytorch.plugins import MixedPrecision
from reader_harness import ReaderTest, Reading, edited, live_state
from training import network, train
from watched_jobs import run_forked

transformers.logging.disable_progress_bar()


def gpt2():
    """Its head is tied, and its norms are nn.LayerNorm under names that do not say so."""
    sizes = {"vocab_size": 64, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def trainer_state(out, **settings):
    kept = []
    trainer_jobs.hugging_face(out, kept.append, **settings)
    return live_state(kept[0].model, kept[0].optimizer)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class HuggingFace(ReaderTest):
    @classmethod
    def setUpClass(cls):
        cls.live = None
        super().setUpClass()
        cls.live = trainer_state(cls.shared / "out", make_model=gpt2)
        cls.place = cls.shared / "out/checkpoint-6"

    def test_the_newest_is_read_with_the_models_names(self):
        reading = self.read_whole(self.place.parent)
        self.assert_holds(reading, self.live)
        self.assertEqual(reading.index["place"], str(self.place))
        self.assertEqual([count["value"] for count in reading.index["counts"]], [6, 6])
        self.assertEqual((reading.index["planned_steps"], reading.index["max_norm"]), (6, 0.1))
        live = trainer_state(self.folder)
        self.assert_holds(self.read_whole(self.folder), live)

    def test_it_passes_whole_and_fails_spoilt(self):
        name = "transformer.h.1.mlp.c_fc.weight"
        self.passes_whole_and_fails_spoilt(self.place, name, self.live[name])
        self.fails_without(self.place, "optimizer.pt", "the optimizer's state is not")
        copy = self.copy_of(self.place)
        shutil.copy(self.place.parent / "checkpoint-3/optimizer.pt", copy)
        self.assertIn("counts of steps disagree", self.judged("check", copy, status=1))
        self.judged("diff", self.place.parent / "checkpoint-3", self.place)

    def test_other_optimizers_and_a_restart_pass(self):
        for number, settings in enumerate(
            (
                {"optim": "adafactor"},
                {
                    "bf16": True,
                    "checkpoint": self.place.parent / "checkpoint-3",
                    "make_model": gpt2,
                },
                {"lr_scheduler_type": "constant", "optim": "adagrad"},
            )
        ):
            trainer_jobs.hugging_face(out := self.folder / str(number), **settings)
            self.assertTrue(all(tensor["exact"] for tensor in self.read(out).tensors.values()))
            self.judged("check", out)
        reading = self.read_whole(self.folder / "0")
        self.assertEqual(reading.index["groups"][0]["values"]["form"], "transformers")
        shapes = {a["key"]: a["shape"] for a in reading.tensors["lm_head.weight"]["arrays"]}
        self.assertEqual(shapes, {"param": [64, 16], "row_var": [64, 1], "col_var": [1, 16]})

    def test_weights_alone_have_no_verdict(self):
        trainer_jobs.hugging_face(self.folder, save_only_model=True)
        self.assertIn("no optimizer's state", self.judged("check", self.folder, status=3))

    def test_names_that_cannot_be_proved_are_indices(self):
        def frozen():
            model = trainer_jobs.llama()
            model.model.layers[0].self_attn.q_proj.requires_grad_(False)
            return model

        trainer_jobs.hugging_face(self.folder / "frozen", make_model=frozen)
        places = {"may have been frozen": self.folder / "frozen"}
        for words, changes in (
            ("does not have the shape of", {"n_embd": 32}),
            ("own code is not run", {"architectures": ["pipeline"]}),
            ("own code, which is not run", {"auto_map": {"AutoModel": "trap.Model"}}),
        ):
            places[words] = copy = self.copy_of(self.place)
            edit_json(copy / "config.json", **changes)
            (copy / "trap.py").write_text(f"open({str(self.folder / 'ran')!r}, 'w')")
        for words, place in places.items():
            reading = self.read_whole(place)
            self.assertIn(words, "".join(reading.index["notes"]))
            self.assertEqual({t["exact"] for t in reading.tensors.values() if t["count"]}, {False})
        self.assertFalse((self.folder / "ran").exists())

    def test_state_in_another_parameters_place_is_no_pass(self):
        copy = self.copy_of(self.place)
        with edited(copy / "optimizer.pt") as saved:
            saved["state"][0], saved["state"][2] = saved["state"][2], saved["state"][0]
        self.assertIn("transformer.wte.weight", self.judged("check", copy, status=1))
        edit_json(copy / "config.json", transformers_version="4.40.0")
        self.assertIn("had another order", self.judged("check", copy, status=3))

    def test_a_folder_that_cannot_be_resumed_fails(self):
        self.fails_without(self.place, "scheduler.pt", "would drop the optimizer")
        self.fails_without(self.place, "model.safetensors", "no file of the model's weights")

    def test_weights_in_shards(self):
        copy = self.copy_of(self.place)
        model = transformers.GPT2LMHeadModel.from_pretrained(self.place)
        (copy / "model.safetensors").unlink()
        model.save_pretrained(copy, max_shard_size=10_000)
        self.assert_holds(self.read_whole(copy), self.live)
        self.fails_without(copy, "model-*.safetensors", "which is not there")
        edit_json(copy / "model.safetensors.index.json", weight_map={"a": "../model.safetensors"})
        self.assertIn("no path inside", Reading(copy).refusal)

    def test_no_code_runs(self):
        self.runs_no_code(self.place, "*.pt")
        self.runs_no_code(self.place, "training_args.bin")

    def test_damaged_bytes(self):
        copy = self.copy_of(self.place)
        (copy / "config.json").unlink()
        self.survives_mutations(copy, "[mot]*", 100)

    def test_accelerates_save_state(self):
        def job():
            accelerator, model = accelerate.Accelerator(cpu=True), network()
            optimizer = torch.optim.AdamW(model.named_parameters())
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4)
            accelerator.prepare(model, optimizer, scheduler)
            train(model, optimizer, steps=6, after=lambda _step: scheduler.step())
            accelerator.save_state(self.folder / "state")
            torch.save(live_state(model, optimizer), self.folder / "live")

        run_forked(job)
        reading, live = self.read_whole(self.folder / "state"), torch.load(self.folder / "live")
        self.assert_holds(reading, live)
        self.assertEqual(reading.index["kind"], "Accelerate")
        self.passes_whole_and_fails_spoilt(self.folder / "state", "0.weight", live["0.weight"])


class Settings(dict):
    """Such as OmegaConf's: a class of the user's that the reader's interpreter may not have."""


class Named(trainer_jobs.Module):
    def __init__(self, settings=None):
        super().__init__()
        self.save_hyperparameters({"settings": Settings(a=[os.getcwd, {1}], b=range(3))})

    def configure_optimizers(self):
        return torch.optim.AdamW(self.named_parameters())


class Overflowing(Named):
    def training_step(self, batch):
        return super().training_step(batch) * (math.inf if self.global_step == 2 else 1)


class Manual(trainer_jobs.Module):
    automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.AdamW(self.net[layer].parameters()) for layer in (0, 2)]


class Lightning(ReaderTest):
    def fitted(self, kind, **settings):
        kept, path = [], self.folder / f"{kind.__name__}.ckpt"
        trainer_jobs.fit(kind, saves=path, prepare=kept.append, **{"steps": 12} | settings)
        return path, live_state(kept[0].lightning_module, kept[0].optimizers[0])

    def test_it_passes_whole_and_fails_spoilt(self):
        path, live = self.fitted(Named)
        self.assert_holds(self.read_whole(path), live)
        self.passes_whole_and_fails_spoilt(path, "net.0.weight", live["net.0.weight"])
        self.runs_no_code(path, "*.ckpt")
        for change, status, words in ((-1, 3, "has lost its place"), (4, 1, "global_step is 12")):
            with edited(path) as saved:
                for state in saved["optimizer_states"][0]["state"].values():
                    state["step"] += change
            self.assertIn(words, self.judged("check", path, status=status))

    def test_a_skipped_step_and_two_optimizers_pass(self):
        scaler = torch.amp.GradScaler("cpu", init_scale=4)
        path, _ = self.fitted(Overflowing, plugins=MixedPrecision("16-mixed", "cpu", scaler))
        self.assertEqual(self.read(path).tensors["net.0.bias"]["count"], 11)
        self.judged("check", path)
        path, _ = self.fitted(Manual, accumulate_grad_batches=1, gradient_clip_val=None)
        self.assertIn("optimizer 1 #0", self.read(path).tensors)
        self.judged("check", path)
