"""Decodes the state of bitsandbytes and torchao from the tables in the file, without either."""

from typing import Any

import torch

from optbench.checkpoints.arrays import FLOAT, Array, Shape, floats
from optbench.checkpoints.inert import Inert
from optbench.codebooks import (
    BITSANDBYTES_BLOCK,
    BITSANDBYTES_RESOLUTIONS,
    TORCHAO_LEAST_SCALE,
    codebook,
    minifloat_codes,
)

NESTED = "__bnb_optimizer_quant_state__"


class UnreadableError(Exception):
    """One tensor's state is in a form that optbench cannot decode. The message says which."""


class _Decoded(Array):
    """Codes, each times the scale of its block. With no table, a code is its own value."""

    def __init__(
        self, shape: Shape, codes: Array, table: Array | None, scales: Array, block: int
    ) -> None:
        super().__init__(shape, torch.float32)
        self.codes, self.scales, self.block = codes, scales, block
        self.is_packed = codes.length * 2 == self.length
        if not self.is_packed and codes.length != self.length:
            raise UnreadableError("its codes do not have its shape")
        if not 2 <= block <= 256 or 256 % block or scales.length != -(-self.length // block):
            raise UnreadableError("its blocks are not a power of two of at most 256 elements")
        self.table = None
        if table is not None:
            if table.length != (16 if self.is_packed else 256) or codes.dtype != torch.uint8:
                raise UnreadableError("its codes do not fit its table")
            self.table = table.values(0, table.length)
            if not self.table.abs().max() <= 1 or len(self.table.unique()) < 2:
                raise ValueError("a table of codes does not lie between -1 and 1")

    def read(self, first: int, out: memoryview) -> None:
        count, low = len(out) // FLOAT, first // self.block
        blocks = (first + count - 1) // self.block + 1 - low
        start = low * self.block
        length = min(blocks * self.block, self.length - start)
        if self.is_packed:
            pairs = self.codes.values(start // 2, length // 2).int()
            values = torch.stack([pairs >> 4, pairs & 15], dim=1).view(-1)
        else:
            values = self.codes.values(start, length)
        if self.table is not None:
            values = self.table.index_select(0, values.int())
        values = torch.nn.functional.pad(values, (0, blocks * self.block - length))
        values.view(blocks, -1).mul_(self.scales.values(low, blocks).view(-1, 1))
        floats(out).copy_(values[first - start : first - start + count])


def unwrapped(value: Any) -> Any:
    """A tensor's subclass as an Array: torchao's decoded, and a DTensor's local shard."""
    fields = value.fields if isinstance(value, Inert) else {}
    if "_local_tensor" in fields:
        return unwrapped(fields["_local_tensor"])
    if not (fields.keys() >= {"codes", "scale"} and value.name.startswith("torchao.optim.")):
        return value
    codes, block = fields["codes"], fields["block_size"]
    array = _Decoded(value.args[0], codes, fields.get("qmap"), fields["scale"], block)
    table = minifloat_codes(codes.dtype) if array.table is None else array.table
    array.storage = codebook(table, block, least_scale=TORCHAO_LEAST_SCALE)
    return array


def _halves(array: Array) -> tuple[Array, Array]:
    return array.part(0, array.shape[1:]), array.part(array.length // 2, array.shape[1:])


def _bitsandbytes(state: dict[str, Any]) -> dict[str, Any]:
    first, second = state.get("state1"), state.get("state2")
    if isinstance(first, Array) and isinstance(second, Array) and first.shape == (2, *second.shape):
        # AdEMAMix stacks its fast and its slow moment.
        state["state1"], state["state3"] = _halves(first)
        if "absmax1" in state:
            state["absmax1"], state["absmax3"] = _halves(state["absmax1"])
            state["qmap3"] = state.get("qmap1")
    for number in "123":
        codes = state.get(f"state{number}")
        table, scales = state.pop(f"qmap{number}", None), state.pop(f"absmax{number}", None)
        if not isinstance(codes, Array) or (codes.dtype != torch.uint8 and table is None):
            continue
        if table is None or scales is None:
            raise UnreadableError("its 8-bit codes have no table, or no scale for each block")
        array = _Decoded(codes.shape, codes, table, scales, BITSANDBYTES_BLOCK)
        # A file does not say which kernel chose its codes, so the coarser one is assumed.
        resolution = max(BITSANDBYTES_RESOLUTIONS.values())
        array.storage = codebook(array.table, BITSANDBYTES_BLOCK, resolution=resolution)
        state[f"state{number}"] = array
    return state


def decoded(state: dict[Any, Any]) -> dict[str, Any]:
    """One tensor's state, with each moment as one Array, and without the entries that are None."""
    flat = {**state, **state.get(NESTED, {}), NESTED: None}
    flat = {str(key): unwrapped(value) for key, value in flat.items() if value is not None}
    return _bitsandbytes(flat) if flat.keys() & {"state1", "state2"} else flat
