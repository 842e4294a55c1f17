"""Reads checkpoints as the C++ program does, spoils them, and runs the program on them."""

import contextlib
import json
import math
import os
import random
import shutil
import signal
import socket
import sys
import tempfile
from pathlib import Path

import torch
from harness import CommandTest
from optbench.checkpoints import kinds, server  # noqa: F401 (forks inherit the readers)

_REACHES = (200, 3000, 2**30)  # from either end of a file, within which a byte is changed
# It stands for the reader's interpreter, and hands its socket to a fork that has PyTorch imported.
HAND_OVER = """#!{python} -S
import socket
with socket.socket(socket.AF_UNIX) as meeting:
    meeting.connect({address!r})
    socket.send_fds(meeting, [b"."], [3])
    meeting.recv(1)
"""


def _fork_readers(listener):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        meeting, _ = listener.accept()
        _, (channel,), _, _ = socket.recv_fds(meeting, 1, 1)
        if os.fork() == 0:
            os.dup(meeting.fileno())
            os.dup2(channel, server.SOCKET)
            server.serve()
        os.close(channel)
        meeting.close()


class Reading:
    """A checkpoint that the reader's server has opened."""

    FLOATS = 2**16

    def __init__(self, path):
        self.server = server.Server()
        with tempfile.NamedTemporaryFile() as memory:
            memory.truncate(4 * self.FLOATS)
            request = {"path": str(path), "memory": memory.name, "floats": self.FLOATS}
            self.index = self.ask(call="open", **request)
        self.refusal = self.index.get("refused")
        self.tensors = {tensor["name"]: tensor for tensor in self.index.get("tensors", ())}

    def ask(self, **request):
        answer = json.loads(json.dumps(self.server.answer(request), allow_nan=False))
        if "error" in answer:
            raise AssertionError(answer["error"])
        return answer

    def values(self, array):
        """It asks for ranges of random lengths, in a random order."""
        length = math.prod(array["shape"])
        chance = random.Random(length)
        cuts = sorted({0, length, *(chance.randint(0, length) for _ in range(5))})
        ranges = [[array["id"], a, b - a, a] for a, b in zip(cuts, cuts[1:], strict=False)]
        chance.shuffle(ranges)
        self.refusal = self.ask(call="read", ranges=ranges).get("refused", self.refusal)
        memory = torch.frombuffer(self.server.memory, dtype=torch.float32)
        return memory[:length].clone().view(array["shape"])

    def state(self):
        """Each tensor's arrays by their keys, and its count as `step`."""
        return {
            name: {array["key"]: self.values(array) for array in tensor["arrays"]}
            | ({} if tensor["count"] is None else {"step": tensor["count"]})
            for name, tensor in self.tensors.items()
        }

    def rules(self):
        return [group["values"]["optimizer"] for group in self.index["groups"]]


def live_state(model, optimizer, whole=lambda tensor: tensor):
    """By name, in the form of Reading.state."""
    found = {}
    for name, param in model.named_parameters():
        own = optimizer.state.get(param, {}) | {"param": param}
        found[name] = {
            key: int(value) if key == "step" else whole(value.detach()).float()
            for key, value in own.items()
        }
    return found


def files_of(place):
    return [place] if place.is_file() else sorted(p for p in place.rglob("*") if p.is_file())


def overwrite(place, old, new):
    """Replaces fp32 values wherever a file has them, with no help from the reader."""
    old, new = (values.contiguous().numpy().tobytes() for values in (old, new))
    holders = [path for path in files_of(place) if old in path.read_bytes()]
    assert holders, f"{place} does not hold the values"
    for path in holders:
        path.write_bytes(path.read_bytes().replace(old, new))


@contextlib.contextmanager
def edited(path):
    """Gives what a file of torch.save holds, and saves it again."""
    saved = torch.load(path, weights_only=False)
    yield saved
    torch.save(saved, path)


class ReaderTest(CommandTest):
    @classmethod
    def setUpClass(cls):
        scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(scratch.cleanup)
        cls.shared, address = Path(scratch.name), f"{scratch.name}/readers"
        cls.python = cls.shared / "python"
        cls.python.write_text(HAND_OVER.format(python=sys.executable, address=address))
        cls.python.chmod(0o755)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen()
            if (process := os.fork()) == 0:
                try:
                    _fork_readers(listener)
                finally:
                    os._exit(1)
        cls.addClassCleanup(os.waitpid, process, 0)
        cls.addClassCleanup(os.kill, process, signal.SIGKILL)

    def read(self, place):
        reading = Reading(place)
        self.assertIsNone(reading.refusal)
        return reading

    def read_whole(self, place):
        reading = self.read(place)
        self.assertEqual(reading.index["missing"] + reading.index["unread"], [])
        self.assertEqual(
            [group["foreign_keys"] for group in reading.index["groups"] if group["foreign_keys"]],
            [],
        )
        return reading

    def assert_holds(self, reading, expected):
        torch.testing.assert_close(reading.state(), expected, rtol=0, atol=0, equal_nan=True)
        self.assertIsNone(reading.refusal)

    def judged(self, command, *places, status=0, python=None):
        """The program's output, with each run of white space as one space."""
        flags = ("--subject-python", python or self.python)
        done = self.optbench(command, *places, *flags, status=status)
        return " ".join((done.stdout + done.stderr).split())

    def copy_of(self, place):
        copy = self.folder / f"copy-{len(list(self.folder.iterdir()))}{place.suffix}"
        (shutil.copytree if place.is_dir() else shutil.copy)(place, copy)
        return copy

    def passes_whole_and_fails_spoilt(self, place, name, state, *flags):
        """`state` has the moments of the tensor `name`."""
        before = {path: path.stat().st_mtime_ns for path in files_of(place)}
        self.judged("check", place, *flags)
        self.assertEqual({path: path.stat().st_mtime_ns for path in files_of(place)}, before)
        m, v = (state[key].flatten() for key in ("exp_avg", "exp_avg_sq"))
        at = slice(first := int(m[:-1].argmin()), first + 1)
        for words, old, new in (
            ("not finite", m[at], m[at] * math.nan),
            ("second moment is zero", v[at], v[at] * 0),
            ("negative", v[at], m[at]),
            ("past what the betas allow", v[at], v[at] / 4096),
        ):
            overwrite(copy := self.copy_of(place), old, new)
            text = self.judged("check", copy, *flags, status=1)
            self.assertIn(words, text)
            self.assertIn(name, text)
        copy = self.copy_of(place)
        holder = next(p for p in files_of(copy) if m[at].numpy().tobytes() in p.read_bytes())
        os.truncate(holder, holder.stat().st_size // 2)
        self.assertIn(f"{holder.name} is truncated", self.judged("check", copy, status=2))

    def fails_without(self, place, pattern, words):
        copy = self.copy_of(place)
        max(copy.rglob(pattern)).unlink()
        self.assertIn(words, self.judged("check", copy, status=1))

    def survives_mutations(self, place, pattern, rounds):
        """A damaged file may be read or refused. Reading raises for any other answer."""
        copy, chance, refusals = self.copy_of(place), random.Random(1), 0
        paths = [path for path in files_of(copy) if path.match(pattern)]
        for _ in range(rounds):
            path = chance.choice(paths)
            whole = path.read_bytes()
            data = bytearray(whole)
            for _ in range(chance.choice((1, 1, 2, 8))):
                # The pickle is at the start of an archive, and its directory at the end.
                at = chance.choice((1, -1)) * chance.randrange(
                    min(len(data), chance.choice(_REACHES))
                )
                data[at] = chance.choice((0, 255, data[at] ^ 1, chance.randrange(256)))
            path.write_bytes(data[: chance.randrange(len(data))] if chance.random() < 0.1 else data)
            reading = Reading(copy)
            for tensor in reading.tensors.values():
                for array in tensor["arrays"]:
                    if math.prod(array["shape"]) <= Reading.FLOATS:
                        reading.values(array)
            refusals += reading.refusal is not None
            path.write_bytes(whole)
        self.assertGreater(refusals, rounds // 10)

    def runs_no_code(self, place, pattern):
        """Each file in turn becomes one that makes a folder if its pickle is run."""
        copy, marker = self.copy_of(place), self.folder / "ran"
        paths = [path for path in files_of(copy) if path.match(pattern)]
        self.assertTrue(paths)
        for path in paths:
            with edited(path) as saved:
                (saved if isinstance(saved, dict) else vars(saved))["trap"] = Trap(marker)
            torch.load(path, weights_only=False)
            marker.rmdir()
        self.assert_holds(self.read(copy), self.read(place).state())
        self.assertFalse(marker.exists())


class Trap:
    """Unpickling it makes a folder, and does no harm."""

    def __init__(self, target, function=None):
        self.call = (function, (target,)) if function else (os.makedirs, (str(target), 0o755, True))

    def __reduce__(self):
        return self.call
