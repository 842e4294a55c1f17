"""Chooses the tensors whose backward passes make an optimizer's gradient, for a plain job."""

from collections import defaultdict

import torch
from torch import Tensor

from optbench.gradients.source import Source
from optbench.parallelism import Parallelism
from optbench.placement import local
from optbench.trace_file import bytes_of

_COMPARED = 64


def cast_key(tensor: Tensor, dtype: torch.dtype) -> tuple[torch.Size, bytes]:
    """Equal for a master that is cast to `dtype`, and for a weight that is that cast."""
    values = local(tensor)
    spread = values.reshape(-1)[:: max(1, values.numel() // _COMPARED)]
    return tensor.shape, bytes_of(spread.to("cpu", dtype).contiguous())


class PlainSources:
    def __init__(self, parallelism: Parallelism) -> None:
        self.parallelism = parallelism
        # By the id of a model's parameter: it, and the master that the job keeps for it by hand.
        self.masters: dict[int, tuple[Tensor, Tensor]] = {}
        self.spare: list[Tensor] = []  # the optimizer's tensors that may be masters of others

    def find(self, own: dict[str, Tensor], named: list[tuple[str, Tensor]]) -> list[Source]:
        """`own` has the optimizer's tensors, and `named` the model's."""
        own_ids = set(map(id, own.values()))
        taken = {id(param) for _, param in named} | {id(m) for _, m in self.masters.values()}
        self.spare = [param for param in own.values() if id(param) not in taken]
        others = []
        if self.spare or self.masters or self.parallelism.deals_out_tensors:
            others = [(name, param) for name, param in named if id(param) not in own_ids]
        source = self.parallelism.source
        return [source(name, param, param) for name, param in own.items()] + [
            source(name, param, self.masters.get(id(param), (None, None))[1])
            for name, param in others
        ]

    def match_masters(self, reached: list[Source]) -> None:
        """Gives a source that a pass has reached the master whose cast it is. Tensors that are
        equal, as biases are at first, wait until updates have told them apart."""
        reached_ids = {id(source.param) for source in reached}
        spare = [master for master in self.spare if id(master) not in reached_ids]
        waiting = [source for source in reached if source.holder is None] if spare else []
        for dtype in {local(source.param).dtype for source in waiting}:
            alike: dict[object, tuple[list[Tensor], list[Source]]] = defaultdict(lambda: ([], []))
            for master in spare:
                alike[cast_key(master, dtype)][0].append(master)
            for source in waiting:
                if local(source.param).dtype == dtype:
                    alike[cast_key(source.param, dtype)][1].append(source)
            for masters, sources in alike.values():
                if len(masters) == len(sources) == 1:
                    sources[0].holder = masters[0]
                    self.masters[id(sources[0].param)] = (sources[0].param, masters[0])
