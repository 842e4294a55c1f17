"""Writes traces from an optimizer in plain Python, which shares no code with the program."""

import json
import math
import random
import struct
from dataclasses import dataclass, field

SHAPES = {"fc.weight": [12, 11], "fc.bias": [12]}
ADAM = {"lr": 0.01, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.1}
ADAM["decoupled_weight_decay"] = True
SGD = {"lr": 0.1, "momentum": 0.9, "dampening": 0.25, "nesterov": False, "weight_decay": 0.1}


def fp32(value):
    return struct.unpack("<f", struct.pack("<f", value))[0]


def bf16(value, carry=None):
    """To nearest even, or else after adding `carry` to the low half of the bits."""
    (bits,) = struct.unpack("<I", struct.pack("<f", value))
    bits += 0x7FFF + (bits >> 16 & 1) if carry is None else carry
    return struct.unpack("<f", struct.pack("<I", bits & 0xFFFF0000))[0]


@dataclass
class Step:
    number: int
    metadata: dict
    tensors: dict = field(default_factory=dict)  # {key: (shape, values)}
    bf16_slots: tuple = ()
    rank: int | None = None

    def values(self, key):
        return self.tensors[key][1]

    def save(self, folder):
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in self.metadata.items()}
        header, data = {"__metadata__": texts}, b""
        for key, (shape, values) in self.tensors.items():
            packed = struct.pack(f"<{len(values)}f", *values)
            is_narrow = key.split("/")[1] in self.bf16_slots
            if is_narrow:
                packed = b"".join(packed[i + 2 : i + 4] for i in range(0, len(packed), 4))
            offsets = [len(data), len(data) + len(packed)]
            header[key] = {
                "dtype": "BF16" if is_narrow else "F32",
                "shape": shape,
                "data_offsets": offsets,
            }
            data += packed
        text = json.dumps(header).encode()
        rank = "" if self.rank is None else f".rank-{self.rank}"
        folder.mkdir(exist_ok=True)
        path = folder / f"step-{self.number:06}{rank}.safetensors"
        path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def adam(h, t, g, p, state, eps_in_root=False):
    b1, b2 = h["betas"]
    g += 0 if h["decoupled_weight_decay"] else h["weight_decay"] * p
    m = b1 * state["exp_avg"] + (1 - b1) * g
    v = b2 * state["exp_avg_sq"] + (1 - b2) * g * g
    corrected = v / (1 - b2**t)
    d = math.sqrt(corrected + h["eps"]) if eps_in_root else math.sqrt(corrected) + h["eps"]
    p *= 1 - h["lr"] * h["weight_decay"] * h["decoupled_weight_decay"]
    return p - h["lr"] * m / (1 - b1**t) / d, {"exp_avg": m, "exp_avg_sq": v}


def sgd(h, t, g, p, state):
    g += h["weight_decay"] * p
    b = g if t == 1 else h["momentum"] * state["momentum_buffer"] + (1 - h["dampening"]) * g
    return p - h["lr"] * (g + h["momentum"] * b if h["nesterov"] else b), {"momentum_buffer": b}


def train(
    numbers=(1, 2, 3), rule=None, declared=ADAM, shapes=SHAPES, cast=None, store=fp32, **metadata
):
    """`rule` is what really happens, `cast` makes a parameter from a master, and `store` rounds."""
    is_adam = "betas" in declared
    rule = rule or (adam if is_adam else sgd)
    moments = ("exp_avg", "exp_avg_sq") if is_adam else ("momentum_buffer",)
    weight = "master" if cast else "param"
    draw = random.Random(0)
    state = {}
    for name, shape in shapes.items():
        weights = [bf16(draw.gauss(0, 0.02)) for _ in range(math.prod(shape))]
        state[name] = {"param": weights, weight: weights} | {m: [0] * len(weights) for m in moments}
    steps = []
    for t in range(1, max(numbers) + 1):
        group = declared | {"params": list(shapes)}
        header = {"optbench_trace": "1", "optimizer": "adam" if is_adam else "sgd", "step": t}
        step = Step(
            t, header | {"groups": [group]} | metadata, bf16_slots=("param",) if cast else ()
        )
        for name, shape in shapes.items():
            old = state[name]
            grad = [fp32(draw.gauss(0, 1e-3)) for _ in old["param"]]
            results = [
                rule(
                    declared,
                    t,
                    g * metadata.get("grad_scale", 1),
                    p,
                    {m: old[m][i] for m in moments},
                )
                for i, (g, p) in enumerate(zip(grad, old[weight], strict=True))
            ]
            new = {m: [fp32(result[1][m]) for result in results] for m in moments}
            new[weight] = [store(result[0]) for result in results]
            if cast:
                new["param"] = [cast(value) for value in new["master"]]
            step.tensors[f"grad/{name}"] = (shape, grad)
            for when, slots in (("before", old), ("after", new)):
                step.tensors |= {
                    f"{when}/{slot}/{name}": (shape, list(v)) for slot, v in slots.items()
                }
            state[name] = new
        if t in numbers:
            steps.append(step)
    return steps


def squares(step, prefix="grad/"):
    return sum(g * g for key, (_, v) in step.tensors.items() if key.startswith(prefix) for g in v)


def over_two_ranks(steps):
    """Cuts fc.weight between its columns, and replicates fc.bias."""
    ranks = []
    for step in steps:
        for rank, columns in enumerate((range(6), range(6, 11))):
            tensors = {
                "fc.weight": {"shape": [12, 11], "offset": [0, columns[0]], "replicas": [rank]},
                "fc.bias": {"shape": [12], "offset": [0], "replicas": [0, 1]},
            }
            metadata = step.metadata | {"rank": rank, "world_size": 2, "tensors": tensors}
            part = Step(step.number, metadata, rank=rank)
            for key, (shape, values) in step.tensors.items():
                part.tensors[key] = (shape, list(values))
                if key.endswith("weight"):
                    part.tensors[key] = (
                        [12, len(columns)],
                        [values[11 * r + c] for r in range(12) for c in columns],
                    )
            ranks.append(part)
    return ranks


def sampled(steps, ranges_at):
    """Keeps of fc.weight the flat ranges that `ranges_at` gives for a step's number."""
    for step in steps:
        ranges = ranges_at(step.number)
        step.metadata["tensors"] = {"fc.weight": {"shape": [12, 11], "ranges": ranges}}
        for key, (_, values) in step.tensors.items():
            if key.endswith("weight"):
                kept = [value for begin, end in ranges for value in values[begin:end]]
                step.tensors[key] = ([len(kept)], kept)
    return steps
