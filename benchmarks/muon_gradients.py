"""The matrices that muon_trials.py steps: of chosen spectra, and from a language model."""

import random
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor

SHAPES = ((32, 32), (64, 64), (48, 192), (192, 48), (32, 512), (128, 96))
SMALL_SHAPES = ((2, 5), (4, 4), (1, 16), (8, 32), (16, 48), (24, 8))
SPECTRA = ("flat", "power", "uneven rows", "condition 1e4", "rank 8", "rank 1")


@dataclass(frozen=True)
class Momentum:
    """A matrix just before a step."""

    kind: str
    weights: Tensor
    momentum: Tensor
    grad: Tensor

    def in_bf16(self) -> "Momentum":
        arrays = (values.bfloat16() for values in (self.weights, self.momentum, self.grad))
        return Momentum(self.kind if self.kind == "rank 1" else "bf16 weights", *arrays)


def synthetic_momentum() -> Momentum:
    is_small = random.random() < 0.15
    rows, columns = random.choice(SMALL_SHAPES if is_small else SHAPES)
    spectrum, rank = random.choice(SPECTRA), min(rows, columns)
    place = torch.arange(rank)
    sizes = {
        "power": 1 / (place + 1),
        "uneven rows": (place + 1) ** -0.5,
        "condition 1e4": 10 ** (-2 * place / rank),
        "rank 8": 1.0 * (place < 8),
        "rank 1": 1.0 * (place < 1),
    }
    left, right = (torch.linalg.qr(torch.randn(side, rank))[0] for side in (rows, columns))
    spread = (torch.randn(rows, 1) + torch.randn(columns)).exp() if spectrum == "uneven rows" else 1

    def gradient() -> Tensor:
        if spectrum == "flat":
            return torch.randn(rows, columns)
        return spread * (
            (left * sizes[spectrum]) @ torch.randn(rank, rank) @ (right * sizes[spectrum]).T
        )

    kinds = {"rank 1": "rank 1", "rank 8": "rank 8"}
    kind = "small" if is_small and spectrum != "rank 1" else kinds.get(spectrum, "full rank")
    # An average of independent gradients at 0.95 has this share of one's size.
    share = (0.05 / 1.95) ** 0.5
    return Momentum(kind, 0.02 * torch.randn(rows, columns), share * gradient(), gradient())


def real_momenta() -> list[Momentum]:
    """From training a small Llama on the bytes of this project's manual."""
    transformers = import_module("transformers")
    pages = sorted(Path(__file__).parents[1].glob("docs/**/*.md"))
    tokens = torch.tensor(list(b"".join(map(Path.read_bytes, pages))))
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes)
    model = transformers.LlamaForCausalLM(config)
    matrices = [param for param in model.model.layers.parameters() if param.ndim == 2]
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    states = [Momentum("real", p, torch.zeros_like(p), p) for p in matrices]
    found = []
    for step in range(60):
        starts = torch.randint(len(tokens) - 64, (8, 1))
        batch = tokens[starts + torch.arange(64)]
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        for index, matrix in enumerate(matrices):
            now = replace(states[index], weights=matrix.detach().clone(), grad=matrix.grad.clone())
            found += [now] * (step > 0)
            states[index] = replace(now, momentum=now.momentum.lerp(now.grad, 0.05))
        optimizer.step()
    return found
