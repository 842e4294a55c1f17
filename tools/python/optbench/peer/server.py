"""Answers the harness, a line of JSON at a time. Tensors pass through memory that both map."""

import dataclasses
import faulthandler
import json
import math
import mmap
import os
import platform
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optbench.adapters.lookup import producer_of
from optbench.peer.case import Case, MissingPackageError, TensorCase, UnsupportedError
from optbench.peer.compiled import graphs_compiled
from optbench.peer.keeper import SOCKET
from optbench.peer.loaded_code import LoadedCode
from optbench.peer.meters import MemoryGauge
from optbench.peer.settings import Audit
from optbench.peer.trainer import Trainer

PROTOCOL = 5
MOST_FRAMES = 8

Message = dict[str, Any]


class Instance:
    """A trainer, and the memory in which it shows its state."""

    def __init__(self, trainer: Trainer, path: str, gauge: MemoryGauge | None = None) -> None:
        self.trainer = trainer
        self.gauge = gauge
        self.repeats = 0
        self.graphs_when_warm: int | None = None
        # The tensor that was last shown, by its index. Each of its slots is asked for in turn,
        # and decoding quantised ones is slow.
        self.decoded: dict[int, dict[str, Tensor]] = {}
        with open(path, "r+b") as file:
            memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.float32)
        names = trainer.case.arrays
        shapes = [tensor.shape for tensor in trainer.case.tensors]
        parts = memory.split([len(names) * math.prod(shape) for shape in shapes])
        self.arrays: list[dict[str, Tensor]] = [
            dict(zip(names, part.view(len(names), *shape).unbind(), strict=True))
            for part, shape in zip(parts, shapes, strict=True)
        ]

    def show_state(self) -> None:
        for weight, arrays in zip(self.trainer.weights, self.arrays, strict=True):
            state = self.trainer.state(weight)
            state.setdefault("master", state["param"])
            for slot in weight.case.slots:
                arrays[slot].copy_(state.get(slot, 0))


def _answer_timed(instance: Instance, gauge: MemoryGauge, request: Message) -> Message:
    trainer = instance.trainer
    if request["call"] == "memory":
        # The harness asks for this once, when the warm-up is over.
        instance.graphs_when_warm = graphs_compiled()
        return {"resting": trainer.resting_bytes(), "peak": gauge.peak()}
    if request["call"] == "repeat":
        instance.decoded.clear()
        if instance.repeats == 0:
            gauge.reset_peak()
        instance.repeats += 1
        times = trainer.repeat_step()
        if instance.graphs_when_warm not in (None, graphs_compiled()):
            raise RuntimeError("torch.compile compiled again after the warm-up")
        return times
    index, slot = request["tensor"], request["slot"]
    part = slice(request["begin"], request["begin"] + request["count"])
    if index not in instance.decoded:
        instance.decoded = {index: trainer.state(trainer.weights[index])}
    state = instance.decoded[index]
    state.setdefault("master", state["param"])
    shown = instance.arrays[index][slot].view(-1)[part]
    shape = trainer.case.tensors[index].shape
    shown.copy_(state[slot].expand(shape).reshape(-1)[part] if slot in state else 0)
    return {}


class Server:
    def __init__(self) -> None:
        self.instances: dict[str, Instance] = {}  # by the paths of their memory
        self.audit = Audit()
        self.code = LoadedCode()
        self.probed: tuple[Case, Message] | None = None

    def probe(self, case: Case) -> Message:
        """The formats show only once the state exists, so a trainer of its own takes a step."""
        probe = Trainer(case, case.memory_format, self.audit)
        grads = [None if t.group is None else torch.full(t.shape, 2**-10) for t in case.tensors]
        probe.step(case.groups, grads, 1.0)
        on_gpu = probe.device == "cuda"
        return {
            "subject": f"{case.subject} ({producer_of(probe.optimizer)})",
            "backend": probe.device,
            "device": torch.cuda.get_device_name() if on_gpu else platform.machine(),
            "isa": "sm_{}{}".format(*torch.cuda.get_device_capability())
            if on_gpu
            else torch.backends.cpu.get_cpu_capability().lower(),
            "tensors": probe.declarations(),
        }

    def open(self, request: Message) -> Message:
        if request["protocol"] != PROTOCOL:
            raise RuntimeError(f"{Path(__file__).parents[1]} is of another version of optbench")
        self.instances.clear()
        self.audit = Audit()
        fields = {field.name: request[field.name] for field in dataclasses.fields(Case)}
        fields["tensors"] = [TensorCase(**entry) for entry in request["tensors"]]
        case = Case(**fields)
        if not case.is_for_speed:
            self.code.watch_reads()
        torch.set_num_threads(case.threads)
        # Memory that was never initialised then holds NaN, not zeros by luck; that takes time.
        torch.use_deterministic_algorithms(not case.is_for_speed, warn_only=True)
        # A case that is timed has just been probed for its check.
        if self.probed is None or self.probed[0] != case:
            self.probed = dataclasses.replace(case, is_timed=True), self.probe(case)
        gauge = MemoryGauge(case.device) if case.is_timed else None
        self.instances[request["memory"]] = Instance(
            Trainer(case, case.memory_format, self.audit), request["memory"], gauge
        )
        return dict(self.probed[1])

    def answer(self, request: Message) -> Message:
        call = request["call"]
        if call == "open":
            return self.open(request)
        instance = self.instances[request["memory"]]
        if instance.gauge and call in ("memory", "repeat", "show"):
            return _answer_timed(instance, instance.gauge, request)
        instance.decoded.clear()
        trainer = instance.trainer
        answer: Message = {}
        if call == "start":
            trainer.set_weights([arrays["param"] for arrays in instance.arrays])
        elif call == "copy":
            copy = trainer.resumed(trainer.memory_format)
            self.instances[request["into"]] = Instance(copy, request["into"])
        elif call == "restart":
            instance.trainer = trainer.resumed(request["memory_format"])
        else:
            given = zip(instance.arrays, request["has_gradient"], strict=True)
            grads = [arrays["grad"] if has_gradient else None for arrays, has_gradient in given]
            answer = trainer.step(request["groups"], grads, request["loss_scale"])
        if call in ("start", "step") and not trainer.case.is_timed:
            instance.show_state()
        return answer


def _traceback_of(error: BaseException) -> str:
    """On one line, with the innermost call first, and without the calls of this package."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent]
    calls = [
        f'File "{frame.filename}", line {frame.lineno} in {frame.name}'
        for frame in reversed((theirs or frames[-1:])[-MOST_FRAMES:])
    ]
    return " | ".join([f"{type(error).__name__}: {' '.join(str(error).split())[:600]}", *calls])


def _answer_or_refusal(server: Server, request: Message) -> Message:
    pid = os.getpid()
    try:
        return server.answer(request)
    except BaseException as error:
        # A worker that the subject forked ends with SystemExit too, and must not answer.
        if os.getpid() != pid:
            raise
        # Opening takes a first step. An optimizer that got through it has taken on the case.
        if request["call"] == "open" and isinstance(error, UnsupportedError | NotImplementedError):
            return {"unsupported": str(error).partition("\n")[0] or "it is not implemented"}
        is_explained = isinstance(error, MissingPackageError)
        return {"error": str(error) if is_explained else _traceback_of(error)}


def _reply(server: Server, line: str) -> bytes:
    request = json.loads(line)
    answer = _answer_or_refusal(server, request)
    answer["settings"] = vars(server.audit)
    answer["code"] = server.code.new_places(is_thorough=request["call"] in ("open", "copy"))
    # A path that is not UTF-8 has surrogates, which the harness could not parse.
    return json.dumps(answer, ensure_ascii=False).encode(errors="replace") + b"\n"


def serve() -> None:
    faulthandler.enable()
    # The harness sends this signal to a subject that hangs, to learn where.
    faulthandler.register(signal.SIGUSR1, chain=True)
    # Some subjects compile an extension, with tools that were installed beside this interpreter.
    os.environ["PATH"] = os.pathsep.join(
        [os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)]
    )
    torch.set_grad_enabled(False)
    os.set_inheritable(SOCKET, False)
    server = Server()
    with socket.socket(fileno=SOCKET) as channel, channel.makefile(encoding="utf-8") as requests:
        for line in requests:
            channel.sendall(_reply(server, line))
