"""Chooses the tensors whose backward passes make an optimizer's gradient, for a plain job."""

from torch import Tensor

from optbench.gradients.masters import Match, candidates
from optbench.gradients.source import Source
from optbench.parallelism import Parallelism
from optbench.placement import rank_and_world

# Each search for masters reads all the weights. They have told themselves apart by then.
MOST_SEARCHES = 4


class PlainSources:
    def __init__(self, parallelism: Parallelism) -> None:
        self.parallelism = parallelism
        self.matches: dict[int, Match] = {}  # by the id of a model's parameter
        self.spare: list[Tensor] = []  # the optimizer's tensors that are not the model's
        self.searches = 0

    def find(self, own: dict[str, Tensor], named: list[tuple[str, Tensor]]) -> list[Source]:
        """`own` has the optimizer's tensors, and `named` the model's."""
        own_ids, model_ids = set(map(id, own.values())), {id(param) for _, param in named}
        self.spare = [param for param in own.values() if id(param) not in model_ids]
        sources = [self.parallelism.source(name, param, param) for name, param in own.items()]
        if self.spare or self.parallelism.deals_out_tensors:
            others = [(name, param) for name, param in named if id(param) not in own_ids]
            sources += [self.parallelism.source(name, param, None) for name, param in others]
        return sources

    def match_masters(self, reached: list[Source]) -> None:
        """Gives each source that a pass has reached the master that the job keeps for it."""
        reached_ids = {id(source.param) for source in reached}
        taken = {id(match.master) for match in self.matches.values() if match.span is None}
        taken |= reached_ids
        spare = [master for master in self.spare if id(master) not in taken]
        waiting = [source for source in reached if source.holder is None]
        if spare and waiting and self.searches < MOST_SEARCHES:
            self.searches += 1
            for found in candidates(spare, [source.param for source in waiting]):
                if len(found) == 1:
                    self.matches.setdefault(id(found[0].param), found[0])
        for source in waiting:
            if match := self.matches.get(id(source.param)):
                source.holder = match.master
                if match.span is not None:
                    # A flat master may be one rank's share, so its replicas say nothing of these.
                    source.ranks = source.ranks or tuple(range(rank_and_world()[1]))
                    source.part = (match.start, match.span)
