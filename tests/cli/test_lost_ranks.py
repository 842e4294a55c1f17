"""A process that dies or hangs ends an MPI job, and the finished cases stay."""

import os
import signal
import subprocess
import time
from pathlib import Path

from harness import PROGRAM
from mpi_jobs import JobTest, mpirun

# The second case would take days.
SWEEP = ("--model", "2000", "--dp", "3", "--checkpoint", "none", "--steps", "2,1000000000")


def process_of(launcher, rank):
    for task in Path(f"/proc/{launcher.pid}/task").iterdir():
        for child in (task / "children").read_text().split():
            variables = Path(f"/proc/{child}/environ").read_bytes().split(b"\0")
            if f"OMPI_COMM_WORLD_RANK={rank}".encode() in variables:
                return int(child)
    raise LookupError(rank)


class LostRanks(JobTest):
    def output_after(self, signal_number, rank, delay=2):
        """The delay lets the second case get past its splits, within which no rank can be named."""
        with subprocess.Popen(
            mpirun(4, *SWEEP, "--timeout", "6"),
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as launcher:
            try:
                next(line for line in launcher.stdout if " pass " in line)
                time.sleep(delay)
                os.kill(process_of(launcher, rank), signal_number)
                output = launcher.communicate(timeout=60)[0]
            finally:
                launcher.terminate()
        report = self.recovered()
        self.assertNotEqual(launcher.returncode, 0)
        self.assertEqual([case["status"] for case in report["cases"]], ["pass", "error"])
        self.assertEqual(report["exit_status"], 3)
        return " ".join(output.split())

    def test_a_hung_rank_is_named_with_the_collective(self):
        self.assertRegex(
            self.output_after(signal.SIGSTOP, 2), "rank 2 did not answer .* waited in "
        )
        self.assertIn("rank 2 did not answer", self.recovered()["cases"][1]["reason"])

    def test_a_hung_rank_0_is_named_by_another(self):
        self.assertIn("rank 0 did not answer", self.output_after(signal.SIGSTOP, 0))

    def test_an_idle_rank_that_hangs_as_a_case_starts_ends_the_job_too(self):
        self.assertIn("did not answer", self.output_after(signal.SIGSTOP, 3, delay=0))

    def test_the_death_of_rank_0_loses_no_finished_case(self):
        self.assertIn("rank 0", self.output_after(signal.SIGKILL, 0))
        again = mpirun(4, *SWEEP, "--timeout", "6", "--resume")
        with subprocess.Popen(
            again, cwd=self.folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as launcher:
            try:
                note = next(line for line in launcher.stderr if line.startswith("Note: "))
            finally:
                launcher.terminate()
        self.assertIn("1 of 2 cases are taken", note)

    def test_a_rank_that_throws_is_named_with_its_cause(self):
        # The first rank of a host checks the memory, so only an allocation can find this limit.
        sweep = ("--model", "300,40000000", "--dp", "2", "--steps", "2", "--checkpoint", "none")
        limited = [":", "-n", "1", "prlimit", "--data=400000000", PROGRAM, "run", *sweep]
        self.finish([*mpirun(1, *sweep), *limited], 3)
        first, second = self.recovered()["cases"]
        self.assertEqual(first["status"], "pass")
        self.assertRegex(second["reason"], "^rank 1.*allocate")

    def test_bad_input_on_one_rank_is_said_once(self):
        second = [":", "-n", "1", PROGRAM, "run", "--model", "absent.json"]
        done = self.finish([*mpirun(1, "--dp", "2"), *second], 2)
        self.assertEqual(done.stderr.count("optbench: rank 1: --model"), 1)
        second[-2:] = ["--tp", "2"]
        self.assertIn("other cases", self.finish([*mpirun(1, "--dp", "2"), *second], 2).stderr)

    def test_a_launcher_that_mpi_does_not_see_is_an_error_and_not_many_runs(self):
        isolated = "OMPI_MCA_ess_singleton_isolated=1 OMPI_MCA_btl=self"
        done = self.shell(f"{isolated} PMI_SIZE=8 optbench run topology", status=3)
        self.assertIn("started 8 ranks", done.stderr)
