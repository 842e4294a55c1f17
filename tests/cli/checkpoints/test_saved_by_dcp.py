"""Folders of torch.distributed.checkpoint, written by two CPU ranks."""

import functools
import io
import pickle

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from reader_harness import ReaderTest, Reading, Trap, live_state
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from training import network, train
from watched_jobs import run_forked


def fsdp2_job(folder):
    """One matrix is cut by columns, so that its chunks are no ranges of it."""
    model = network()
    by_columns = lambda param: Shard(1) if param.shape == (80, 64) else None  # noqa: E731
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)), shard_placement_fn=by_columns)
    groups = [[p for p in model.parameters() if p.ndim == n] for n in (2, 1)]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}])
    train(model, optimizer, steps=6)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"app": {"model": weights, "optim": state}}, checkpoint_id=folder / "nested")
    _, flat = get_state_dict(
        model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True)
    )
    for step in (6, 60):
        progress = {"step": step, "ntokens_seen": 0}
        titan = weights | {"optimizer": flat, "train_state": progress}
        dcp.save(titan, checkpoint_id=folder / f"titan-{step}/step-{step}")
    live = live_state(model, optimizer, lambda tensor: tensor.full_tensor())
    if dist.get_rank() == 0:
        torch.save(live, folder / "live")


class Dcp(ReaderTest):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        run_forked(functools.partial(fsdp2_job, cls.shared), ranks=2)
        cls.live, cls.nested = torch.load(cls.shared / "live"), cls.shared / "nested"

    def test_each_form_reads_as_the_live_state_and_converts_to_the_same(self):
        for place in (self.nested, self.shared / "titan-6/step-6"):
            with self.subTest(place.name):
                reading = self.read_whole(place)
                self.assert_holds(reading, self.live)
                self.assertEqual(
                    (reading.index["ranks"], reading.index["is_state_sharded"]), (2, True)
                )
                decays = [group["values"]["weight_decay"] for group in reading.index["groups"]]
                self.assertEqual((decays, reading.tensors["2.bias"]["group"]), ([0.01, 0], 1))
                dcp_to_torch_save(place, self.folder / "whole.pt")
                self.assert_holds(self.read_whole(self.folder / "whole.pt"), self.live)
                self.judged("diff", self.nested, self.folder / "whole.pt")

    def test_it_passes_whole_and_fails_spoilt(self):
        for place in (self.nested, self.shared / "titan-6"):
            self.passes_whole_and_fails_spoilt(place, "0.weight", self.live["0.weight"])
            for rank in range(2):
                self.fails_without(
                    place, f"__{rank}_0.distcp", f"__{rank}_0.distcp, which is not there"
                )
        self.assertIn("step is 60", self.judged("check", self.shared / "titan-60", status=1))
        (copy := self.copy_of(self.nested)).joinpath(".metadata").unlink()
        self.assertIn("lacks .metadata", self.judged("check", copy, status=2))

    def test_an_optimizer_whose_keys_are_indices(self):
        model = network()
        train(model, optimizer := torch.optim.AdamW(model.named_parameters()))
        dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=self.folder)
        self.assert_holds(self.read_whole(self.folder), live_state(model, optimizer))

    def with_metadata(self, change):
        path = self.copy_of(self.nested) / ".metadata"
        change(metadata := pickle.loads(path.read_bytes()), path.parent)
        path.write_bytes(pickle.dumps(metadata))
        return path.parent

    def test_no_code_runs(self):
        trap = Trap(marker := self.folder / "ran")

        def plant(metadata, folder):
            """In the metadata, in a saved object, and in a chunk."""
            metadata.trap = trap
            for item, place in metadata.storage_data.items():
                with open(folder / place.relative_path, "r+b") as file:
                    file.seek(place.offset)
                    value = torch.load(io.BytesIO(file.read(place.length)))
                    if item.fqn.endswith("foreach"):
                        value = trap
                    elif item.fqn.endswith("exp_avg"):
                        value.trap = trap
                    place.offset = file.seek(0, io.SEEK_END)
                    torch.save(value, buffer := io.BytesIO())
                    place.length = file.write(buffer.getvalue())

        self.assert_holds(self.read(copy := self.with_metadata(plant)), self.live)
        self.assertFalse(marker.exists())
        pickle.loads((copy / ".metadata").read_bytes())
        self.assertTrue(marker.exists())

    def test_a_path_cannot_leave_the_folder(self):
        for prefix in (f"{self.nested}/", "../" * 20 + f"{self.nested}/"):

            def redirect(metadata, _folder, prefix=prefix):
                for place in metadata.storage_data.values():
                    place.relative_path = prefix + place.relative_path

            self.assertIn("no path inside", Reading(self.with_metadata(redirect)).refusal)

    def test_a_chunk_that_is_not_listed(self):
        def drop(metadata, _folder):
            metadata.state_dict_metadata["app.optim.state.0.bias.exp_avg"].chunks.pop()

        self.assertIn("40 of its 80", self.judged("check", self.with_metadata(drop), status=1))

    def test_damaged_bytes(self):
        self.survives_mutations(self.nested, ".metadata", 200)
        self.survives_mutations(self.nested, "*.distcp", 40)
