"""Files of torch.save, in the layouts that jobs give them."""

import argparse
import collections
import io
import math
import os
import pickle
import re
import sys
import zipfile
from pathlib import Path
from unittest import mock

import numpy
import torch
from optbench.checkpoints import torch_file
from reader_harness import ReaderTest, Reading, Trap, edited, live_state
from training import network, train

LEGACY = {"_use_new_zipfile_serialization": False}


def trained(make=torch.optim.AdamW, model=None, named=True):
    model = model or network()
    optimizer = make(model.named_parameters() if named else model.parameters())
    train(model, optimizer, steps=6)
    return model, optimizer


class TorchSave(ReaderTest):
    def saved(self, value, **options):
        path = self.folder / f"saved-{len(list(self.folder.iterdir()))}.pt"
        torch.save(value, path, **options)
        return path

    def whole(self, model, optimizer, **options):
        return self.saved({"model": model.state_dict(), "opt": optimizer.state_dict()}, **options)

    def test_it_passes_whole_and_fails_spoilt(self):
        model, optimizer = trained()
        path = self.whole(model, optimizer)
        self.passes_whole_and_fails_spoilt(path, "2.weight", optimizer.state[model[2].weight])
        with edited(path) as saved:
            saved["opt"]["state"][0]["step"].zero_()
        self.assertIn("count of 0.weight is 0", self.judged("check", path, status=1))

    def test_the_real_interpreter_reads_a_folder_that_is_read_only(self):
        path = self.whole(*trained())
        self.folder.chmod(0o555)
        self.addCleanup(self.folder.chmod, 0o755)
        self.assertIn("torch.save", self.judged("check", path, python=sys.executable))

    def test_a_python_without_pytorch_is_told_what_to_install(self):
        bare = self.folder / "python"
        bare.write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
        bare.chmod(0o755)
        text = self.judged("check", self.whole(*trained()), status=2, python=bare)
        self.assertIn("pip install torch", text)

    def test_each_format_and_dtype_reads_as_the_live_state(self):
        for dtype in (torch.float32, torch.bfloat16, torch.float64):
            model, optimizer = trained(model=network(dtype))
            for options in ({}, LEGACY, {"pickle_protocol": 4}):
                with self.subTest(dtype=dtype, **options):
                    reading = self.read_whole(self.whole(model, optimizer, **options))
                    self.assert_holds(reading, live_state(model, optimizer))

    def test_an_ordinary_file_needs_only_pytorchs_loader(self):
        model, optimizer = trained()
        path = self.saved({"opt": optimizer.state_dict(), "args": argparse.Namespace(lr=1)})
        with mock.patch.object(torch_file, "unpickle", side_effect=AssertionError):
            self.assertEqual(self.read(path).rules(), ["adam"])

    def test_an_archive_that_another_tool_rewrote(self):
        model, optimizer = trained()
        path = self.whole(model, optimizer)
        for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            copy = self.folder / f"{method}.pt"
            with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w", method) as new:
                for name in reversed(old.namelist()):
                    new.writestr(name, old.read(name))
        self.assert_holds(self.read(self.folder / "0.pt"), live_state(model, optimizer))
        self.assertIn("compressed", Reading(copy).refusal)

    def test_views_of_one_storage(self):
        flat = torch.randn(4000)
        views = {
            "a.turned": flat[7:607].view(20, 30).T,
            "a.channels": flat[:720].view(2, 3, 10, 12).permute(0, 3, 1, 2),
            "a.skipping": flat[5::3],
            "a.repeated": flat[11:16].expand(4, 5),
            "a.single": flat[9],
            "a.empty": flat[:0],
            "a.narrow": flat.bfloat16().view(40, 100)[3:, 5:50],
        }
        tied = {"a.again": views["a.turned"], "a.indices": torch.arange(3)}
        for options in ({}, LEGACY):
            reading = self.read_whole(self.saved(views | tied, **options))
            self.assert_holds(reading, {name: {"param": v.float()} for name, v in views.items()})
            self.assertEqual({tensor["group"] for tensor in reading.tensors.values()}, {None})

    def test_without_names_no_weight_is_joined_to_state(self):
        model, optimizer = trained(named=False)
        reading, live = self.read(self.whole(model, optimizer)), live_state(model, optimizer)
        weights = {name: {"param": own.pop("param")} for name, own in live.items()}
        self.assert_holds(reading, {f"#{n}": own for n, own in enumerate(live.values())} | weights)
        self.assertEqual([t["exact"] for t in reading.tensors.values()], [False] * 4 + [True] * 4)

    def test_nested_with_wrappers_a_scheduler_and_an_average(self):
        model, optimizer = trained()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, numpy.float64(0.02), 10)
        wrapped = {f"module._orig_mod.{k}": v for k, v in model.state_dict().items()}
        average = {name: value * 0.5 for name, value in model.state_dict().items()}
        run = collections.defaultdict(list, optimizers=[optimizer.state_dict()])
        saved = {"ema": average, "model": wrapped, "run": run, "best": torch.tensor(math.inf)}
        reading = self.read_whole(self.saved(saved | {"scheduler": scheduler.state_dict()}))
        others = {f"ema.{name}": {"param": value} for name, value in average.items()}
        self.assert_holds(reading, live_state(model, optimizer) | others)
        (group,) = reading.index["groups"]
        self.assertEqual((group["peak_lr"], group["largest_beta1"]), (0.02, 0.95))
        (count,) = reading.index["counts"]
        self.assertEqual((count["value"], count["relation"]), (0, "any_pace"))

    def test_a_scheduler_that_has_run_on_without_its_optimizer(self):
        _, optimizer = trained()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
        for position, status in ((6, 0), (101, 1)):
            while scheduler.last_epoch < position:
                scheduler.step()
            self.judged(
                "check", self.saved([optimizer.state_dict(), scheduler.state_dict()]), status=status
            )

    def test_two_optimizers_whose_names_collide(self):
        (first, adam), (second, sgd) = trained(), trained(lambda p: torch.optim.SGD(p, 0.1, 0.9))
        models = {"G": first.state_dict(), "D": second.state_dict()}
        reading = self.read(self.saved(models | {"g": adam.state_dict(), "d": sgd.state_dict()}))
        self.assertEqual(reading.rules(), ["adam", "sgd"])
        self.assertEqual([group["optimizer"] for group in reading.index["groups"]], [0, 1])
        state = reading.state()
        self.assertEqual(state["optimizer d 0.bias"].keys(), {"momentum_buffer"})
        self.assertTrue(torch.equal(state["D.0.bias"]["param"], second[0].bias))

    def test_a_pickled_optimizer_has_its_own_weights(self):
        model, optimizer = trained()
        self.assert_holds(self.read(self.saved([optimizer])), live_state(model, optimizer))

    def test_state_that_is_absent(self):
        model = network()
        model[0].bias.requires_grad_(False)
        path = self.whole(*trained(model=model))
        with edited(path) as saved:
            del saved["opt"]["state"][0]["exp_avg_sq"]
            saved["opt"]["param_groups"][0]["lr"] = math.nan
        reading = self.read(path)
        self.assertEqual(reading.index["groups"][0]["values"]["lr"], "nan")
        self.assertEqual(reading.state()["0.weight"].keys(), {"param", "exp_avg", "step"})
        self.assertEqual((reading.tensors["0.bias"]["group"], reading.rules()), (0, ["adam"]))
        self.assertIn(
            "0.weight has no exp_avg_sq",
            self.judged("check", path, "--allow", "untrained", status=1),
        )

    def test_a_master_of_which_only_the_low_bits_are_kept(self):
        """Transformer Engine keeps it so, and needs a GPU. The first remainder is negative."""
        master = torch.tensor([1.007, -0.3001, 2.5e-8])
        param = master.bfloat16()
        low = (master.view(torch.int32) - param.float().view(torch.int32)).short()
        state = {"exp_avg": master, "exp_avg_sq": master**2, "master_param": low}
        group = {"params": ["a.w"], "lr": 1, "betas": (0.9, 0.99), "eps": 0, "weight_decay": 0}
        optimizer = {"state": {"a.w": state}, "param_groups": [group]}
        reading = self.read_whole(self.saved({"model": {"a.w": param}, "opt": optimizer}))
        self.assertTrue(torch.equal(reading.state()["a.w"]["master"], master))
        self.assertIn("only the low bits", self.read(self.saved(optimizer)).index["unread"][0][1])

    def test_a_folder_of_parts_and_a_folder_of_checkpoints(self):
        model, optimizer = trained()
        torch.save(model.state_dict(), self.folder / "model.pt")
        torch.save(optimizer.state_dict(), self.folder / "optim.pt")
        self.assert_holds(self.read(self.folder), live_state(model, optimizer))
        self.whole(model, optimizer), self.whole(model, optimizer)
        self.assertIn("several checkpoints", Reading(self.folder).refusal)

    def test_refusals_say_what_is_wrong(self):
        model, optimizer = trained()
        archive, legacy = (self.whole(model, optimizer, **o).read_bytes() for o in ({}, LEGACY))
        other = io.BytesIO()
        with zipfile.ZipFile(other, "w") as foreign:
            foreign.writestr("a/b.txt", "text")
        for words, data in (
            ("truncated", b""),
            ("truncated", archive[:-30]),
            ("truncated", legacy[:-4]),
            ("truncated", legacy[:400]),
            ("damaged", archive.replace(b"exp_avg_sq", b"exp_avg_sQ")),
            ("not a checkpoint", b"step,loss\n1,2.5\n"),
            ("not a checkpoint", other.getvalue()),
            ("not a checkpoint", pickle.dumps(Trap(self.folder / "ran"))),
            ("holds no optimizer state", self.saved({"epoch": 3}).read_bytes()),
        ):
            (path := self.folder / "bad.pt").write_bytes(data)
            self.assertRegex(self.judged("check", path, status=2), rf"bad\.pt (is )?{words}")
        self.assertFalse((self.folder / "ran").exists())

    def test_memory_stays_near_one_tensor(self):
        """The file has 256 MiB of holes, in tensors of 16 MiB of which half are transposed."""
        tensors = {f"a.{n}": torch.empty(2048, 2048).transpose(0, n % 2) for n in range(16)}
        with torch.serialization.skip_data():
            reading = self.read(self.saved(tensors))

        def kibibytes(key):
            return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before = kibibytes("VmRSS")
        for number in range(16):
            ranges = [[number, first, 2**16, 0] for first in range(0, 2**22, 2**20)]
            self.assertEqual(reading.ask(call="read", ranges=ranges), {})
        self.assertLess(kibibytes("VmHWM") - before, 48 * 1024)

    def test_a_file_that_shrinks_while_it_is_read(self):
        reading = self.read(path := self.whole(*trained()))
        os.truncate(path, 2000)
        reading.state()
        self.assertIn("is truncated", reading.refusal)

    def test_no_code_runs_and_nothing_is_imported(self):
        model, optimizer = trained()
        marker, usual = (
            self.folder / "ran",
            {"model": model.state_dict(), "opt": optimizer.state_dict()},
        )
        # PyTorch's loader takes a stand-in for the first. It refuses the module of the second.
        for trap in (Trap(marker, Path.mkdir), Trap(marker), Trap("this", __import__)):
            for options in ({}, LEGACY, {"pickle_protocol": 4}):
                path = self.saved(usual | {"trap": trap}, **options)
                self.assert_holds(self.read(path), live_state(model, optimizer))
                self.assertFalse(marker.exists() or "this" in sys.modules)
        torch.load(self.saved(Trap(marker, Path.mkdir)), weights_only=False)
        self.assertTrue(marker.exists())

    def test_damaged_bytes(self):
        model, optimizer = trained()
        torch.serialization.set_crc32_options(False)
        self.addCleanup(torch.serialization.set_crc32_options, True)
        for options in ({}, LEGACY):
            self.survives_mutations(self.whole(model, optimizer, **options), "*.pt", 300)
