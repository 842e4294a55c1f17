"""The recorder under DDP, FSDP2 and tensor parallelism, on two CPU ranks."""

import os
import sys
import tempfile
import unittest
from pathlib import Path

import optbench
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from trace_harness import TraceTest
from training import loss_of, network, train


def restarted(rank, folder, loads):
    """Only rank 0 saves, and the job runs on past its checkpoint."""
    for is_restart in (False, True):
        model = torch.nn.parallel.DistributedDataParallel(network())
        optimizer = torch.optim.AdamW(model.parameters())
        if is_restart:
            weights, state = torch.load(f"{folder}.pt")
            model.load_state_dict(weights)
            if loads or rank == 0:
                optimizer.load_state_dict(state)
        with optbench.record(optimizer, model, folder):
            train(model, optimizer, 21)
            if rank == 0 and not is_restart:
                torch.save((model.state_dict(), optimizer.state_dict()), f"{folder}.pt")
            train(model, optimizer, 3)
        dist.barrier()


def job(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    models = {
        "ddp": torch.nn.parallel.DistributedDataParallel(network()),
        "fsdp": fully_shard(network(), mesh=mesh),
        "tp": parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}),
        "unsynchronised": network(),
    }
    for name, model in models.items():
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        recorder = optbench.record(
            optimizer, model, folder / name, 3, max_elements=2048 if name == "tp" else None
        )
        torch.manual_seed(0 if name == "tp" else rank)
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(model).backward()
            recorder.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
    for loads in (True, False):
        restarted(rank, folder / f"restart-{loads}", loads)
    dist.barrier()
    # Gloo's threads can abort an interpreter that is shutting down.
    sys.stderr.flush()
    os._exit(0)


class TwoRanks(TraceTest):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.traces = Path(folder.name)
        torch.multiprocessing.spawn(job, (cls.traces,), nprocs=2)

    def test_each_layout_passes_with_its_norm(self):
        for name in ("ddp", "fsdp", "tp"):
            case = self.checked(self.traces / name, "--strict")
            self.assertEqual(
                (case["metrics"]["elements"], case["checks"]["grad_norm"]["compared"]), (5443, 12)
            )
            self.assertEqual("replicas" in case["checks"], name != "fsdp")

    def test_ranks_that_do_not_reduce_fail(self):
        self.assertIn(
            "not summed", self.failure(self.traces / "unsynchronised", "replicas")["cause"]
        )

    def test_each_rank_must_restore_what_one_rank_saved(self):
        self.assertIn("1 restart", self.checked(self.traces / "restart-True")["checked"])
        lost = self.failure(self.traces / "restart-False", "resume")
        self.assertEqual(lost["failure"]["rank"], 1)
        self.assertIn("is fresh", lost["cause"])

    def test_diff_lines_shards_up_with_whole_tensors(self):
        done = self.optbench("diff", self.traces / "ddp", self.traces / "tp", status=1)
        self.assertIn("step 1", done.stdout)
        self.assertIn("the gradients differ", done.stdout)


if __name__ == "__main__":
    unittest.main()
