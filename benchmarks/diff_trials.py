"""Measures `optbench diff`: how often it cries wolf, cannot tell, or calls a fault equivalent.

Each trial compares one batch on one rank with the same job in another form. The jobs are two MLPs,
a tiny Llama and a tiny GPT-2, which take 12 clipped AdamW steps at an lr of 1e-3 or of 1e-2.

The limits were fixed on seeds below 108, and results/diff-trials.csv has the verdicts on the
default ones. It needs transformers, and tools/python on PYTHONPATH.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import optbench
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

MODELS = ("tanh", "relu", "llama", "gpt2")
DTYPES = ("fp32", "bf16")
ON_RANKS = ("ddp", "fsdp2")
HONEST = ("accumulation", *ON_RANKS)
# Each is a job that accumulates. A late fault comes only at the last step.
FAULTS = (
    "factor 2",
    "factor 1.1",
    "uneven parts",
    "late factor 2",
    "late lost part",
    "late tensor",
)
STEPS, ROWS, PARTS = 12, 12, 3


def network(kind: str) -> Any:
    if kind == "llama":
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
        return LlamaForCausalLM(LlamaConfig(vocab_size=128, num_attention_heads=4, **sizes))
    if kind == "gpt2":
        dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        tokens = {"vocab_size": 128, "bos_token_id": 0, "eos_token_id": 0}
        return GPT2LMHeadModel(
            GPT2Config(n_positions=16, n_embd=32, n_layer=2, n_head=4, **tokens, **dropout)
        )
    bend = nn.Tanh if kind == "tanh" else nn.ReLU
    return nn.Sequential(nn.Linear(32, 128), bend(), nn.Linear(128, 128), bend(), nn.Linear(128, 4))


def batch(kind: str, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    if kind in ("tanh", "relu"):
        return torch.randn(ROWS, 32, generator=generator)
    starts = torch.randint(60, (ROWS, 1), generator=generator)
    return starts + torch.randint(4, (ROWS, 16), generator=generator).cumsum(1)


def loss_of(model: Any, rows: Tensor) -> Any:
    if rows.is_floating_point():
        return (model(rows).float() - rows[:, :4].sin()).square().mean()
    return model(rows, labels=rows).loss


def parts_of(rows: Tensor, form: str, is_last: bool) -> list[tuple[Tensor, float]]:
    """The microbatches, each with the weight of its loss."""
    if form == "plain":
        return [(rows, 1)]
    if form in ON_RANKS:
        return [(rows.chunk(2)[dist.get_rank()], 1)]
    parts = rows.split([5, 4, 3]) if form == "uneven parts" else rows.chunk(PARTS)
    if form == "late lost part" and is_last:
        parts = parts[:-1]
    factor = {"factor 2": 2, "factor 1.1": 1.1, "late factor 2": 1 + is_last}.get(form, 1)
    return [(part, factor / PARTS) for part in parts]


def train(folder: Path, kind: str, dtype: str, seed: int, form: str) -> None:
    torch.manual_seed(seed)
    model = network(kind)
    if form in ON_RANKS:
        model = nn.parallel.DistributedDataParallel(model) if form == "ddp" else fully_shard(model)
    step = 0
    if form == "late tensor":
        list(model.parameters())[3].register_hook(lambda grad: grad * (1 + (step == STEPS)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=(1e-3, 1e-2)[seed % 2])
    with optbench.record(optimizer, model, folder / f"{kind}-{dtype}-{form}"):
        for step in range(1, STEPS + 1):
            optimizer.zero_grad()
            for rows, weight in parts_of(batch(kind, 1000 * seed + step), form, step == STEPS):
                with torch.autocast("cpu", enabled=dtype == "bf16"):
                    loss = loss_of(model, rows)
                (weight * loss).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()


def train_rank(rank: int, folder: Path, seed: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    for kind, dtype, form in itertools.product(MODELS, DTYPES, ON_RANKS):
        train(folder, kind, dtype, seed, form)
    dist.barrier()


def record_all(folder: Path, seed: int) -> None:
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=train_rank, args=(rank, folder, seed)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    for kind, dtype, form in itertools.product(MODELS, DTYPES, ("plain", HONEST[0], *FAULTS)):
        train(folder, kind, dtype, seed, form)


def verdict_of(program: str, first: Path, second: Path) -> str:
    command: list[str | Path] = [program, "diff", first, second, "--json", "-"]
    return str(
        json.loads(subprocess.run(command, capture_output=True, check=False).stdout)["verdict"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/bin/optbench")
    parser.add_argument("--seeds", type=int, nargs="+", default=(108, 109))
    parser.add_argument("--keep", type=Path, help="a folder for the traces, which are then reused")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    verdicts: dict[tuple[str, str], Counter[str]] = {}
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (arguments.keep or Path(scratch)).absolute() / str(seed)
            if not folder.exists():
                folder.mkdir(parents=True)
                record_all(folder, seed)
            for dtype, form, kind in itertools.product(DTYPES, HONEST + FAULTS, MODELS):
                traces = (folder / f"{kind}-{dtype}-{name}" for name in ("plain", form))
                verdict = verdict_of(arguments.program, *traces)
                verdicts.setdefault((dtype, form), Counter())[verdict] += 1
    for (dtype, form), counts in verdicts.items():
        print(f"{dtype} {form:15} {dict(counts)}")


if __name__ == "__main__":
    main()
