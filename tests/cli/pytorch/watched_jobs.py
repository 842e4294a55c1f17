"""Runs jobs as `optbench watch` does, in forks of one process that has imported PyTorch."""

import functools
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time

import torch
import torch._dynamo
import torch.distributed as dist
from optbench import observer, watching
from trace_harness import TraceTest

PATIENCE = 300
OPEN = re.compile("gradients|the gradients of|the gradient's scale|the loss of a single")


def watch_starter(folder, steps=None):
    """Gives a function that begins a process as `optbench watch` does. All who call that one
    function belong to one watch."""
    asked = {"folder": str(folder), "steps": steps, "variants": [], "id": time.time_ns() // 1000}

    def begin():
        os.environ["OPTBENCH_WATCH"] = json.dumps(asked)
        watching.begin()

    return begin


def _run_rank(job, begin, store, rank, world):
    if begin:
        begin()
    if world > 1:
        ranks = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world))
        os.environ.update(ranks | sizes, GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world)
    torch.manual_seed(rank)
    job()
    # A fork leaves through os._exit, which runs no exit handlers.
    observer._end_all()
    if world > 1:
        dist.barrier()
    sys.stderr.flush()


def run_forked(job, folder=None, ranks=1, steps=None):
    """With a folder, the job is watched."""
    begin = folder and watch_starter(folder, steps)
    with tempfile.TemporaryDirectory() as meeting:
        fork = multiprocessing.get_context("fork")
        processes = [
            fork.Process(target=_run_rank, args=(job, begin, f"{meeting}/store", rank, ranks))
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(PATIENCE)
            process.kill()
    if codes := [process.exitcode for process in processes if process.exitcode != 0]:
        raise RuntimeError(f"a rank ended with {codes[0]}")


class WatchTest(TraceTest):
    def watched(self, job, *arguments, ranks=1, folder=None, steps=None, **options):
        folder = folder or self.folder / f"trace-{len(list(self.folder.iterdir()))}"
        run_forked(functools.partial(job, *arguments, **options), folder, ranks, steps)
        return folder

    def cases(self, folder, *flags, status=0):
        done = self.optbench("check", folder, *flags, "--json", "-", status=status)
        return json.loads(done.stdout)["cases"]

    def passes(self, folder, *checked):
        """Each of its optimizers passes, and has its gradients and `checked` judged."""
        cases = self.cases(folder)
        for case in cases:
            self.assertLessEqual({"gradients", *checked}, set(case["checked"]))
            self.assertEqual([text for text in case.get("not_checked", ()) if OPEN.match(text)], [])
        return cases

    def fails(self, folder, check, words):
        self.assertIn(words, self.failure(folder, check)["cause"])
