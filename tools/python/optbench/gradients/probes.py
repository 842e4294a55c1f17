"""The elements at which a gradient is followed. They depend on the logical shape alone, so that
every rank probes the same ones, whatever part it holds, with no word between the ranks."""

import functools
import math

import torch
from torch import Tensor

from optbench.placement import Place

MOST_PROBES = 1024


def _positions(length: int) -> Tensor:
    """From the last element on, in strides of about length / phi, which spreads the first few as
    evenly as all of them. The stride is coprime to the length, so no element comes twice."""
    stride = round(length * (math.sqrt(5) - 1) / 2)
    while math.gcd(stride, length) != 1:
        stride += 1
    turns = torch.arange(min(length, MOST_PROBES), device="cpu")
    return (length - 1 + turns * stride) % max(length, 1)


@functools.lru_cache(maxsize=512)
def _indices(place: Place, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each probe: its index among the values that the rank holds, and whether it holds it."""
    rest = _positions(math.prod(place.shape))
    index, is_held, stride = torch.zeros_like(rest), torch.ones_like(rest, dtype=torch.bool), 1
    offset, shard = place.offset or (0,) * len(place.shape), place.shard or place.shape
    for size, start, extent in reversed(list(zip(place.shape, offset, shard, strict=True))):
        coordinate, rest = rest % max(size, 1) - start, rest // max(size, 1)
        is_held &= (coordinate >= 0) & (coordinate < extent)
        index, stride = index + coordinate * stride, stride * extent
    if place.span is not None:
        is_held &= (index >= place.span[0]) & (index < place.span[1])
        index = index - place.span[0]
    return (index * is_held).to(device), is_held.to(device)


def length_of(place: Place) -> int:
    """How many values a rank holds at that place."""
    return place.span[1] - place.span[0] if place.span else math.prod(place.shard or place.shape)


def probe(values: Tensor, place: Place, elsewhere: float, count: int = MOST_PROBES) -> Tensor:
    """The first `count` probes as fp32, on the values' device. Those that lie on another rank have
    the value `elsewhere`."""
    index, is_held = (part[:count] for part in _indices(place, values.device))
    if values.numel() == 0:
        return torch.full_like(index, elsewhere, dtype=torch.float32)
    return torch.where(is_held, values.take(index).float(), elsewhere)
