"""Driven optimizers that raise, crash or are interrupted, and runs of them that are resumed."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

from harness import PROGRAM, CommandTest
from test_subjects import PYTHON

SHORT = ("--model", "40", "--steps", "6", *PYTHON)

FACTORIES = """
import ctypes, os, subprocess, sys, time, torch

def acting(groups, step, action, scale=1):
    class Mine(torch.optim.AdamW):
        count = 0
        def step(self):
            self.count += 1
            if self.count == step:
                action()
            for weight in self.param_groups[0]["params"]:
                weight.grad *= scale
            super().step()
    return Mine(groups)

def no_kernel(*_):
    raise NotImplementedError("no such kernel")

def bad_pointer():
    ctypes.string_at(0)

def start_workers():
    # The first leaves the process group, and the second also loses its parent, as a daemon does.
    worker = subprocess.Popen(["sleep", "600"], start_new_session=True)
    line = "sleep 600 >/dev/null & echo $!"
    daemon = subprocess.check_output(line, shell=True, start_new_session=True, text=True)
    with open("pids", "w") as file:
        file.write(f"{os.getpid()} {worker.pid} {daemon}")

def honest(groups): return acting(groups, 0, None)
def refuses(groups): return acting(groups, 1, no_kernel)
def gives_up(groups): return acting(groups, 2, no_kernel)
def exits(groups): return acting(groups, 2, sys.exit)
def fails_then_gives_up(groups): return acting(groups, 3, no_kernel, scale=2)
def crashes(groups): return acting(groups, 2, lambda: (start_workers(), bad_pointer()))
def hangs(groups): return acting(groups, 2, lambda: (start_workers(), time.sleep(600)))

def cannot_load(groups):
    optimizer = honest(groups)
    optimizer.load_state_dict = no_kernel
    return optimizer

def imports(groups):
    return acting(groups, 5, lambda: __import__("helper"))
"""


def within_seconds(seconds, holds):
    deadline = time.monotonic() + seconds
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.01)
    return holds()


class Endings(CommandTest):
    def setUp(self):
        super().setUp()
        (self.folder / "mine.py").write_text(FACTORIES)
        self.pids = self.folder / "pids"

    def cases(self, *names, status):
        subjects = ",".join(f"mine.py:{name}" for name in names)
        return self.report("--subject", subjects, *SHORT, status=status)["cases"]

    def survivors(self):
        return [pid for pid in self.pids.read_text().split() if Path("/proc", pid).exists()]

    def test_only_a_refusal_of_the_first_step_is_a_skip(self):
        names = ("honest", "refuses", "gives_up", "exits", "cannot_load", "crashes")
        honest, refuses, *errors = self.cases(*names, status=3)
        self.assertEqual((honest["status"], refuses["status"]), ("pass", "skip"))
        patterns = (
            r"step 2: NotImplementedError: no such kernel .* in no_kernel .* in step",
            r"step 2: SystemExit.*mine.py",
            r"loaded its state: NotImplementedError",
            r"signal 11 .* during step 2.*mine.py\", line \d+ in bad_pointer .* in step",
        )
        for case, pattern in zip(errors, patterns, strict=True):
            self.assertEqual(case["status"], "error")
            self.assertRegex(case["reason"], pattern)
        self.assertEqual(self.survivors(), [])

    def test_a_failure_before_an_exception_stands_unless_it_was_expected(self):
        expected = {"check": "step", "reason": "known", "when": {"seed": 2}}
        suite = {"subject": "mine.py:fails_then_gives_up", "seed": [1, 2], "xfail": [expected]}
        (self.folder / "s.json").write_text(json.dumps(suite))
        failed, excused = self.report("s.json", *SHORT, status=1)["cases"]
        self.assertEqual((failed["status"], excused["status"]), ("fail", "error"))
        self.assertEqual(failed["checks"][0]["failure"]["step"], 1)
        self.assertIn("no such kernel", " ".join(failed["warnings"]))

    def test_no_worker_outlives_a_signal(self):
        command = [PROGRAM, "run", "--subject", "mine.py:hangs", *SHORT]
        # After SIGKILL nobody can wait for the workers, so they are given a moment.
        for number, status, seconds in ((signal.SIGTERM, 3, 0), (signal.SIGKILL, -9, 30)):
            self.pids.write_text("")
            with subprocess.Popen(
                command,
                cwd=self.folder,
                env={**os.environ, "TMPDIR": str(self.folder)},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            ) as run:
                has_started = within_seconds(120, lambda: len(self.survivors()) == 3)
                run.send_signal(number)
            self.assertEqual((has_started, run.returncode), (True, status))
            self.assertTrue(within_seconds(seconds, lambda: not self.survivors()))

    def test_resume_notices_a_change_in_what_the_subject_imports(self):
        command = ("run", "--subject", "mine.py:imports,optbench", *SHORT, "--resume")

        def note(status=0):
            return " ".join(self.optbench(*command, status=status).stderr.split())

        (self.folder / "helper.py").write_text("")
        self.assertIn("nothing to resume", note())
        (self.folder / "unrelated.py").write_text("")
        self.assertIn("2 of 2 cases are taken", note())
        (self.folder / "helper.py").write_text("raise ValueError")
        self.assertRegex(note(status=3), "1 of 2 cases are taken.*has changed: .*helper.py")
