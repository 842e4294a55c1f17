"""Subjects under torch.compile: their fastest settings, and the proof that they are compiled."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

# By default Inductor inlines the bias correction, and a CPU then takes two powers for each vector
# of weights. With this it computes them once for each tensor, and the step is five times as fast.
CPU_OPTIONS = {"realize_opcount_threshold": 2}


def graphs_compiled() -> int:
    """How many graphs this process has compiled so far."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return int(utilities.counters["stats"]["unique_graphs"]) if utilities else 0


def keep_vector_code(device: str) -> None:
    """Inductor writes scalar code for a CPU unless a probe library loads in a process that has no
    PyTorch. With conda-forge's build it never does, since only PyTorch brings the Sleef library."""
    if device != "cpu" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return
    settings = import_module("torch._inductor.config").cpp
    choice = import_module("torch._inductor.cpu_vec_isa")
    if settings.vec_isa_ok is None and not choice.pick_vec_isa():
        settings.vec_isa_ok = True
        choice.valid_vec_isa_list.cache_clear()


@functools.cache
def _compiled_step(kind: Any, device: str) -> Callable[[Any], bool]:
    """The function that it gives returns whether its compiled form ran."""
    # The wrappers around `step` break the graph, and between breaks code may run eagerly unseen.
    bare_step = inspect.unwrap(kind.step)

    def step(optimizer: Any) -> bool:
        bare_step(optimizer)
        return bool(torch.compiler.is_compiling())

    options = CPU_OPTIONS if device == "cpu" else None
    compiled: Callable[[Any], bool] = torch.compile(
        step, fullgraph=True, dynamic=False, options=options
    )
    return compiled


def compile_step(optimizer: Any, device: str) -> Any:
    """Makes the step of one of torch.optim's optimizers a single graph, and gives the optimizer."""
    keep_vector_code(device)
    for group in optimizer.param_groups:
        # A number would be a constant of the graph, which each step of a schedule would recompile.
        group["lr"] = torch.tensor(group["lr"], dtype=torch.float32, device=device)
    compiled = _compiled_step(optimizer.__class__, device)
    # With a strong reference, the state would stay in memory until the next garbage collection.
    owner = weakref.ref(optimizer)

    def step() -> None:
        # Each optimizer gets a graph of its own, and one process serves many cases.
        with import_module("torch._dynamo.utils").disable_cache_limit():
            if not compiled(owner()):
                raise RuntimeError(
                    "the step ran eagerly: torch.compile is turned off, as by TORCHDYNAMO_DISABLE"
                )

    optimizer.step = step
    return optimizer
