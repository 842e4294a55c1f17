"""Measures how often the Muon check fails an honest step, and how often it names a planted fault.

Each trial is one step of one matrix under a package's real Muon, which is the least that the check
is ever given. It needs torch, transformers, muon-optimizer, emerging-optimizers and deepspeed:

    PYTHONPATH=tools/python python benchmarks/muon_trials.py build/bin/optbench --seed 8

A quarter of the matrices are from training a small Llama. The others have chosen spectra, and sides
from 1 to 512. The limits were fixed on other seeds than 8, whose results are in
results/muon-trials.csv. The Llama trains on the manual, so its matrices change with that text.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import types
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from muon_gradients import Momentum, real_momenta, synthetic_momentum
from optbench import trace_file
from optbench.adapters.lookup import adapter_for
from torch import Tensor

TYPES = ("simple", "quintic", "polar_express")
# By fault: what its cause must say, and what a pass must list as not checked.
WORDS = {
    "shards": ("blocks of", "gathering of shards"),
    "fused QKV": ("QKV", "QKV split"),
    "a missing iteration": ("4 iterations, not 5", "iteration count"),
    "no Nesterov": ("Nesterov momentum is not", "Nesterov"),
    "another scale rule": ("is scaled by", "scale rule"),
    "other coefficients": ("coefficients, not", "coefficients"),
    "a lost decay": ("weight decay is not applied", "weight decay"),
}


@dataclass(frozen=True)
class Setup:
    package: str
    lr: float
    decay: float = 0.1
    nesterov: bool = True
    steps: int = 5
    coefficients: str = "simple"
    scale: str = "shape_scaling"

    def make(self, params: list[Tensor]) -> Any:
        settings = {"lr": self.lr, "weight_decay": self.decay, "momentum": 0.95}
        if self.package == "torch":
            scale = "original" if self.scale == "shape_scaling" else "match_rms_adamw"
            own = {"nesterov": self.nesterov, "ns_steps": self.steps, "adjust_lr_fn": scale}
            return torch.optim.Muon(params, **settings | own)
        if self.package == "emerging":
            return import_module("emerging_optimizers.orthogonalized_optimizers").Muon(
                params,
                **settings,
                nesterov=self.nesterov,
                num_ns_steps=self.steps,
                coefficient_type=self.coefficients,
                scale_mode=self.scale,
            )
        return import_module(self.package).SingleDeviceMuon(params, **settings)


KELLERS = ("muon", "deepspeed.runtime.zero.muon.original_muon")


def some_setup(packages: tuple[str, ...], dtype: torch.dtype) -> Setup:
    package = random.choice(packages)
    lr = random.choice((3e-4, 2e-3, 2e-2) if dtype == torch.float32 else (2e-3, 2e-2))
    setup = Setup(package, lr, random.choice((0.01, 0.1)))
    if package in KELLERS:
        return setup
    setup = replace(setup, scale=random.choice(("shape_scaling", "spectral")))
    return replace(setup, coefficients=random.choice(TYPES)) if package == "emerging" else setup


def qkv_rows(rows: int) -> list[Tensor]:
    """Q's, K's and V's, with two query groups of two heads."""
    groups = torch.arange(rows).view(2, -1).split([rows // 4, rows // 8, rows // 8], dim=1)
    return [kind.flatten() for kind in groups]


def stepped(setup: Setup, start: Momentum, parts: list[tuple[Any, Any]]) -> tuple[Tensor, Tensor]:
    """The weights and the momentum after a step that takes each part as a matrix of its own."""
    weights, momentum = start.weights.clone(), start.momentum.clone()
    for part in parts:
        param = torch.nn.Parameter(weights[part].clone())
        param.grad = start.grad[part].clone()
        optimizer = setup.make([param])
        optimizer.state[param]["momentum_buffer"] = momentum[part].clone()
        optimizer.step()
        weights[part], momentum[part] = param.detach(), optimizer.state[param]["momentum_buffer"]
    return weights, momentum


def planted(fault: str, setup: Setup, shape: torch.Size) -> tuple[Setup, list[tuple[Any, Any]]]:
    everything, (rows, columns) = slice(None), shape
    parts: list[tuple[Any, Any]] = [(everything, everything)]
    if fault == "shards":
        count = random.choice((2, 4))
        parts = random.choice(
            (
                [(block, everything) for block in torch.arange(rows).chunk(count)],
                [(everything, block) for block in torch.arange(columns).chunk(count)],
            )
        )
    if fault == "fused QKV" and random.random() < 0.5:
        blocks = torch.arange(rows).split([rows // 2, rows // 4, rows // 4])
        parts = [(block, everything) for block in blocks]
    changes: dict[str, dict[str, Any]] = {
        "a missing iteration": {"steps": 4},
        "no Nesterov": {"nesterov": False},
        "another scale rule": {
            "scale": "shape_scaling" if setup.scale == "spectral" else "spectral"
        },
        "other coefficients": {
            "coefficients": random.choice(sorted({*TYPES} - {setup.coefficients}))
        },
        "a lost decay": {"decay": 0},
    }
    return replace(setup, **changes.get(fault, {})), parts


def save_trial(folder: Path, start: Momentum, fault: str | None) -> None:
    dtype, rows = start.weights.dtype, len(start.weights)
    packages: tuple[str, ...] = ("torch", "emerging") if fault else ("torch", "emerging", *KELLERS)
    if dtype != torch.float32:
        packages = tuple(package for package in packages if package != "emerging")
    declared = some_setup(("emerging",) if fault == "other coefficients" else packages, dtype)
    is_qkv = fault == "fused QKV" or (fault is None and rows % 8 == 0 and random.random() < 0.1)
    real, parts = planted(fault or "", declared, start.weights.shape)
    if is_qkv and not fault:
        parts = [(kind, slice(None)) for kind in qkv_rows(rows)]
    weights, momentum = stepped(real, start, parts)
    if dtype == torch.bfloat16 and not real.nesterov:
        # PyTorch then spoils its momentum too, which would give the fault away.
        momentum = start.momentum.lerp(start.grad, 0.05)
    adapter = adapter_for(declared.make([torch.nn.Parameter(start.weights.clone())]))
    group, param = next(adapter.parameters())
    entry: dict[str, Any] = {"math": adapter.math(group, param)}
    if is_qkv:
        entry["matrices"] = {"row_kinds": [rows // 4, rows // 8, rows // 8]}
    arrays = {"grad/w": start.grad, "before/param/w": start.weights, "after/param/w": weights}
    arrays |= {"before/momentum_buffer/w": start.momentum, "after/momentum_buffer/w": momentum}
    metadata = {"optbench_trace": "1", "optimizer": "muon", "step": 30, "tensors": {"w": entry}}
    metadata["groups"] = [adapter.settings(group, param) | {"params": ["w"]}]
    folder.mkdir()
    arrays = {name: values.contiguous() for name, values in arrays.items()}
    trace_file.write(folder / "step-000030.safetensors", arrays, metadata)


def outcome_of(case: dict[str, Any], fault: str | None) -> str:
    (step,) = (check for check in case["checks"] if check["name"] == "step")
    if fault is None:
        return "FALSE ALARM" if step["status"] == "fail" else "no alarm"
    cause, gap = WORDS[fault]
    if step["status"] == "fail":
        return "named" if cause in step["cause"] else "caught"
    gaps = [text for text in case.get("not_checked", ()) if gap in text or "update of" in text]
    return "not checked" if gaps else "MISSED"


def trials(arguments: argparse.Namespace) -> Iterator[tuple[str | None, Momentum]]:
    real = real_momenta()

    def draw() -> Momentum:
        return random.choice(real) if random.random() < 0.25 else synthetic_momentum()

    for fault in [None] * arguments.honest + list(WORDS) * arguments.faulty:
        start = draw()
        while fault and min(start.weights.shape) < 8:
            start = draw()
        is_narrow = fault != "other coefficients" and random.random() < 0.15
        yield fault, start.in_bf16() if is_narrow else start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--honest", type=int, default=2000)
    parser.add_argument("--faulty", type=int, default=200, help="trials of each fault")
    parser.add_argument("--keep", type=Path, help="a folder for the traces")
    arguments = parser.parse_args()
    random.seed(arguments.seed)
    torch.manual_seed(arguments.seed)
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    # Emerging-Optimizers imports its Triton kernels even where it cannot use them.
    sys.modules["emerging_optimizers.triton_kernels"] = kernels = types.ModuleType("triton_kernels")
    vars(kernels)["HAS_TRITON_340"] = False
    # DeepSpeed takes fp16 for its Gram iteration on a GPU, which is the harder case.
    vars(import_module(KELLERS[1]))["ns_compute_dtype"] = lambda _: torch.float16
    tallies: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    worst = 0.0
    with tempfile.TemporaryDirectory() as scratch:
        folders = {}
        for number, (fault, start) in enumerate(trials(arguments)):
            save_trial(folder := Path(arguments.keep or scratch) / str(number), start, fault)
            folders[str(folder)] = fault, start.kind
        command = [arguments.program, "check", *folders, "--json", "-"]
        cases = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)[
            "cases"
        ]
    for case, (fault, kind) in zip(cases, folders.values(), strict=True):
        outcome = outcome_of(case, fault)
        tallies[fault or "honest", kind][outcome] += 1
        if fault is None:
            worst = max(worst, float(case["checks"][0]["value"]))
        if outcome in ("FALSE ALARM", "MISSED", "caught"):
            print(case["id"], outcome, fault, kind, case.get("reason"))
    for (fault, kind), tally in sorted(tallies.items()):
        print(f"{fault:20} {kind:16} {dict(sorted(tally.items()))}")
    print(f"the worst honest step is at {worst:.2f} of its limit")


if __name__ == "__main__":
    main()
