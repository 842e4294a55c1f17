"""Finds by their values which weights a job's own master copies stand for.

Equal values, as of new biases, tell nothing apart. Those wait until updates have made them differ.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from optbench.placement import is_dtensor, local
from optbench.trace_file import bytes_of

_COMPARED = 64
_HEAD = 8


@dataclass(frozen=True)
class Match:
    param: Tensor
    master: Tensor
    # For a flat master of several weights: the span of the weight that it has, and where in it.
    span: tuple[int, int] | None = None
    start: int = 0


def _key(values: Tensor, dtype: torch.dtype) -> bytes:
    return bytes_of(values.to("cpu", dtype).contiguous())


def _spread(tensor: Tensor) -> Tensor:
    flat = local(tensor).reshape(-1)
    return flat[:: max(1, len(flat) // _COMPARED)]


def _whole_matches(masters: list[Tensor], params: list[Tensor]) -> Iterator[list[Match]]:
    for dtype in dict.fromkeys(local(param).dtype for param in params):
        alike: dict[object, list[Tensor]] = defaultdict(list)
        for master in masters:
            alike[master.shape, _key(_spread(master), dtype)].append(master)
        found: dict[object, list[Match]] = defaultdict(list)
        for param in (param for param in params if local(param).dtype == dtype):
            key = (param.shape, _key(_spread(param), dtype))
            found[key] += [Match(param, master) for master in alike.get(key, ())]
        yield from found.values()


def _continues(master: Tensor, start: int, param: Tensor, begin: int) -> Match | None:
    """The match, if the master from `start` on is the weight from `begin` on."""
    flat = local(param).reshape(-1)[begin:]
    part = local(master)[start : start + len(flat)]
    for count in (_HEAD, len(part)):
        if not torch.equal(part[:count].to(flat), flat[: min(count, len(part))]):
            return None
    return Match(param, master, (begin, begin + len(part)), start) if len(part) else None


def _beginnings(master: Tensor, params: list[Tensor]) -> list[Match]:
    """Where a flat master may begin: a rank's share of one can begin within a weight."""
    found = []
    for param in params:
        flat = local(param).reshape(-1)
        begins = (flat == local(master)[0].to(flat)).nonzero().flatten()
        if len(master) > 1:
            after = flat[(begins + 1).clamp(max=len(flat) - 1)]
            begins = begins[(after == local(master)[1].to(flat)) | (begins == len(flat) - 1)]
        found += [_continues(master, 0, param, begin) for begin in begins[:_COMPARED].tolist()]
    return [match for match in found if match and _is_telling(match)]


def _is_telling(match: Match) -> bool:
    """A few values at the end of a weight may equal a master's by chance."""
    return match.span is not None and (match.span[0] == 0 or match.span[1] - match.span[0] >= _HEAD)


def _flat_matches(master: Tensor, params: list[Tensor]) -> Iterator[list[Match]]:
    found = _beginnings(master, params)
    while found:
        yield found
        match = found[0]
        if len(found) > 1 or match.span is None:
            return
        start = match.start + match.span[1] - match.span[0]
        found = [after for param in params if (after := _continues(master, start, param, 0))]


def candidates(masters: list[Tensor], params: list[Tensor]) -> Iterator[list[Match]]:
    """Sets of matches whose values agree. A set of one is certain."""
    whole = [found for found in _whole_matches(masters, params) if found]
    yield from whole
    taken = {id(match.master) for found in whole for match in found}
    plain = [param for param in params if not is_dtensor(param) and param.numel()]
    for master in masters:
        if master.ndim == 1 and len(master) and not is_dtensor(master) and id(master) not in taken:
            yield from _flat_matches(master, plain)
