"""Runs a job of megatron_jobs under either way of recording it."""

import dataclasses

import megatron_jobs
import optbench
from trace_harness import TraceTest
from watched_jobs import watch_starter


class MegatronTest(TraceTest):
    def _new_folder(self):
        return self.folder / f"job-{len(list(self.folder.iterdir()))}"

    def watched(self, job, trace=None):
        """Each rank begins as `optbench watch` makes it begin, which spares an import a job."""
        folder = self._new_folder()
        trace = trace or folder / "trace"
        self.weights = megatron_jobs.run(job, folder, begin=watch_starter(trace))
        return trace

    def recorded(self, job):
        folder = self._new_folder()

        def record(trainer):
            return optbench.record(trainer.optimizer, trainer.chunks, folder / "trace")

        self.weights = megatron_jobs.run(job, folder, record)
        return folder / "trace"

    def passes(self, trace, *also):
        """It passes, and the whole step was checked."""
        case = self.checked(trace)
        self.assertLessEqual({"update", "gradients", "clipping", *also}, set(case["checked"]))
        self.assertEqual([what for what in case.get("not_checked", ()) if "gradient" in what], [])
        return case

    def catches(self, job, bug, check, cause):
        for run in (self.watched, self.recorded):
            with self.subTest(bug=bug, job=job, way=run.__name__):
                trace = run(dataclasses.replace(job, bug=bug))
                self.assertIn(cause, self.failure(trace, check)["cause"])
