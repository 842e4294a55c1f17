"""Runs the built program in a folder of its own."""

import json
import os
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

PROGRAM = Path(os.environ["OPTBENCH"])
ROOT = Path(__file__).resolve().parents[2]
SMALL = ("--model", "300", "--steps", "3", "--clip-grad", "0.25", "--backend", "cpu")


def safetensors_bytes(tensors):
    """A file of F32 vectors, from {name: values}."""
    header, data = {}, b""
    for name, values in tensors.items():
        offsets = [len(data), len(data) + 4 * len(values)]
        header[name] = {"dtype": "F32", "shape": [len(values)], "data_offsets": offsets}
        data += struct.pack(f"<{len(values)}f", *values)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def refuse_constant(name):
    raise ValueError(f"{name} is not JSON")


def drift_of(case):
    return next(check for check in case["checks"] if check["name"] == "drift")


def decider_of(case):
    """The run that the case's drift check has the result of."""
    return next(run for run in case["drift_runs"] if run["decided"])


class CommandTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def finish(self, command, status):
        path = f"{PROGRAM.parent}{os.pathsep}{os.environ['PATH']}"
        done = subprocess.run(
            command,
            cwd=self.folder,
            env={**os.environ, "PATH": path},
            capture_output=True,
            encoding="utf-8",
            check=False,
        )
        self.assertEqual(done.returncode, status, f"{command}\n{done.stdout}{done.stderr}")
        return done

    def optbench(self, *arguments, status=0):
        return self.finish([PROGRAM, *arguments], status)

    def shell(self, line, status=0):
        return self.finish(["bash", "-c", line], status)

    def report(self, *arguments, status=0):
        done = self.optbench("run", *arguments, "--json", "-", status=status)
        return json.loads(done.stdout, parse_constant=refuse_constant)
