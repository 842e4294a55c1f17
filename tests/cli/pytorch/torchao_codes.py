"""What torchao makes of hard blocks. Run this file to write tests/data/torchao-8bit.safetensors."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torchao.optim.subclass_8bit import OptimState8bit

SAVED = Path(__file__).resolve().parents[2] / "data/torchao-8bit.safetensors"
BLOCK = 256


def quantised(values, signed):
    state = OptimState8bit.zeros(values.shape, signed=signed, dtype=torch.float32)
    state.copy_(values)
    return state


def hard_blocks(signed):
    table = quantised(torch.zeros(BLOCK), signed).qmap
    # A block that ends in 1 has a scale of 1, so these are the ties and the floats beside them.
    middles = table[:-1] + (table[1:] - table[:-1]) / 2
    beside = [(middles.view(torch.int32) + step).view(torch.float32) for step in range(-2, 3)]
    blocks = [torch.cat([values, torch.ones(1)]) for values in beside]
    # Under other scales a tie depends on the last bit of the division.
    blocks += [table, blocks[2] * 0.3, blocks[2] * 7e30]
    noise = torch.randn(2, BLOCK, generator=torch.Generator().manual_seed(0))
    wide = noise[0] * (4 * noise[1]).exp()
    # The last four are under the floor of the scale.
    unit = wide / wide.abs().max()
    blocks += [wide, -wide, unit * 9e-13, unit * 1e-17, unit * 1e-39, torch.zeros(BLOCK)]
    values = torch.cat(blocks)
    return values if signed else values.abs()


def arrays_of(slot, values):
    state = quantised(values, signed=slot == "exp_avg")
    arrays = {
        "input": values,
        "codes": state.codes,
        "scales": state.scale,
        "table": state.qmap,
        "output": state.dequantize(),
    }
    return {f"{slot}.{name}": array for name, array in arrays.items()}


if __name__ == "__main__":
    first = arrays_of("exp_avg", hard_blocks(signed=True))
    save_file(first | arrays_of("exp_avg_sq", hard_blocks(signed=False)), SAVED)
