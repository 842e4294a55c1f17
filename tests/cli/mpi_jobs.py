"""Starts the program under Open MPI, on this host only."""

import json
import shutil
import unittest

from harness import PROGRAM, CommandTest

HAS_MPI = shutil.which("mpirun") and (PROGRAM.parent.parent / "lib/liboptbench_mpi.so").exists()
LAUNCHER = ("mpirun", "--allow-run-as-root", "--oversubscribe")
ON_THIS_HOST = ("--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo")


def mpirun(ranks, *arguments, command="run"):
    return [*LAUNCHER, *ON_THIS_HOST, "-n", str(ranks), PROGRAM, command, *arguments]


def digests(report):
    return {case["id"]: case["digest"] for case in report["cases"]}


@unittest.skipUnless(HAS_MPI, "this build has no MPI")
class JobTest(CommandTest):
    def latest(self):
        return json.loads((self.folder / "results/latest.json").read_text())

    def recovered(self):
        """The report of a job that did not end, from its journal if it had no time to write one."""
        done = self.optbench("report", "results/latest.json", "--json", "-", status=3)
        return json.loads(done.stdout)

    def job(self, ranks, *arguments, status=0):
        self.finish(mpirun(ranks, *arguments), status)
        return self.latest()
