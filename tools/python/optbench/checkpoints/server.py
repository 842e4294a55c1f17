"""Answers the C++ program, a line of JSON at a time. Values pass through memory that both map.

{"call": "open", "path": P, "memory": M, "floats": N} is answered with the index, and
{"call": "read", "ranges": [[id, first, count, offset], ...]} with {} once the values are in the
memory. Either may be answered with {"refused": sentence}, or {"error": traceback} for our own bug.
"""

import gc
import json
import mmap
import os
import socket
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optbench.checkpoints.files import MISREAD, RefusedError

if TYPE_CHECKING:
    from optbench.checkpoints.arrays import Array

SOCKET = 3

Message = dict[str, Any]


class Server:
    def __init__(self) -> None:
        self.place = Path()
        self.arrays: list[Array] = []
        self.memory = memoryview(b"")

    def _open(self, request: Message) -> Message:
        self.place = Path(request["path"])
        if find_spec("torch") is None:
            raise RefusedError(
                f"reading {self.place} needs PyTorch, which {sys.executable} lacks: run"
                " `pip install torch`, or name another Python with --subject-python"
            )
        from optbench.checkpoints.kinds import read_index

        with open(request["memory"], "r+b") as file:
            self.memory = memoryview(mmap.mmap(file.fileno(), 4 * request["floats"]))
        index = read_index(self.place)
        self.arrays = index.arrays()
        return index.to_json()

    def _read(self, ranges: list[list[int]]) -> Message:
        for number, first, count, offset in ranges:
            array, out = self.arrays[number], self.memory[4 * offset : 4 * (offset + count)]
            if not 0 <= first <= array.length - count or len(out) != 4 * count:
                raise RuntimeError(f"array {number} has no range of {count} from {first}")
            if count:
                array.read(first, out)
        return {}

    def answer(self, request: Message) -> Message:
        try:
            return (
                self._open(request) if request["call"] == "open" else self._read(request["ranges"])
            )
        except RefusedError as error:
            return {"refused": str(error)}
        except OSError as error:
            return {"refused": f"{error.filename or self.place} cannot be read: {error.strerror}"}
        except MISREAD as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            return {
                "refused": f"{self.place} is damaged, or laid out in a way that optbench does not"
                f" know ({type(error).__name__} in {place.name}: {error!s:.200})"
            }
        except Exception:
            return {"error": traceback.format_exc()}


def serve() -> None:
    # The judge has the other cores, and decoding is bound by memory.
    os.environ["OMP_NUM_THREADS"] = "1"
    # An index is many small objects that live to the end, which each collection would visit.
    gc.disable()
    server = Server()
    with socket.socket(fileno=SOCKET) as channel, channel.makefile("rb") as requests:
        for line in requests:
            answer = server.answer(json.loads(line.decode(errors="surrogateescape")))
            # A name that is not UTF-8 has surrogates, which the C++ program could not parse.
            text = json.dumps(answer, ensure_ascii=False, allow_nan=False)
            channel.sendall(text.encode(errors="replace") + b"\n")
    # Tearing PyTorch down takes half a second, and nothing is left to save.
    os._exit(0)
