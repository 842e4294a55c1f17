"""The state of bitsandbytes and torchao, against the packages' own decoding."""

import os
import subprocess
import sys

# torchao would compile its step, and gives the same codes without that.
os.environ["TORCHDYNAMO_DISABLE"] = "1"

import bitsandbytes
import torch
import torch.distributed.checkpoint as dcp
import torchao.optim
from bitsandbytes.functional import dequantize_blockwise
from reader_harness import ReaderTest, edited
from training import network, train

NO_PACKAGES = """
import pathlib, sys
from optbench.checkpoints.kinds import read_index
for path in sys.argv[1:]:
    assert read_index(pathlib.Path(path)).tensors[0].arrays["exp_avg"].storage
assert not {"torchao", "bitsandbytes", "transformers"} & sys.modules.keys()
"""


class LowBit(ReaderTest):
    def saved(self, kind, model=None):
        model = model or network()
        optimizer = kind(model.named_parameters())
        train(model, optimizer, steps=6)
        path = self.folder / f"{kind.__module__}.{kind.__name__}.pt"
        self.whole = {"model": model.state_dict(), "opt": optimizer.state_dict()}
        torch.save(self.whole, path)
        return path, optimizer.state[model[0].weight]

    def test_torchao(self):
        for kind in (torchao.optim.AdamW8bit, torchao.optim.AdamW4bit, torchao.optim.AdamWFp8):
            with self.subTest(kind):
                path, live = self.saved(kind)
                reading = self.read_whole(path)
                for key in ("exp_avg", "exp_avg_sq"):
                    read = reading.state()["0.weight"][key]
                    self.assertTrue(torch.equal(read, live[key].dequantize()))
                storage = reading.tensors["0.weight"]["arrays"][1]["storage"]
                self.assertEqual(storage["block"], live["exp_avg"].block_size)
                self.judged("check", path)
                dcp.save(self.whole, checkpoint_id=path.with_suffix(""))
                self.assert_holds(self.read_whole(path.with_suffix("")), reading.state())
                with edited(path) as saved:
                    saved["opt"]["state"][0]["exp_avg_sq"].scale[3] = torch.nan
                self.assertIn("0.weight", self.judged("check", path, status=1))

    def test_bitsandbytes(self):
        optim, linear = bitsandbytes.optim, torch.nn.Linear
        for kind, rule, keys in (
            (optim.AdamW8bit, "adam", ("exp_avg", "exp_avg_sq")),
            (optim.AdEMAMix8bit, "ademamix", ("exp_avg", "exp_avg_sq")),
            (optim.Lion8bit, "unknown", ("state1",)),
        ):
            with self.subTest(kind):
                # 64 x 81 elements leave the last block ragged.
                width = 80 if rule == "ademamix" else 81
                path, live = self.saved(
                    kind, torch.nn.Sequential(linear(64, width), linear(width, 3))
                )
                reading = self.read_whole(path)
                self.assertEqual(reading.rules(), [rule])
                for number, key in enumerate(keys, 1):
                    codes, scales, table = (
                        live[f"{k}{number}"] for k in ("state", "absmax", "qmap")
                    )
                    own = dequantize_blockwise(
                        codes, absmax=scales.flatten(), code=table, blocksize=256
                    )
                    read = reading.state()["0.weight"][key]
                    self.assertTrue(torch.equal(read, own.view(-1, *read.shape)[0]))
                self.judged("check", path, status=3 if rule == "unknown" else 0)
        self.assertEqual(self.read_whole(self.saved(optim.AdamW32bit)[0]).rules(), ["adam"])

    def test_neither_package_is_imported(self):
        paths = [self.saved(package.optim.AdamW8bit)[0] for package in (torchao, bitsandbytes)]
        subprocess.run([sys.executable, "-B", "-c", NO_PACKAGES, *paths], check=True)
        for path in paths:
            self.survives_mutations(path, "*.pt", 100)
