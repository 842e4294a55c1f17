"""The sums over a tensor that Adafactor or LAMB needs, where a file has only a sample or a shard.

Each rank sums its own shard, in double, and `optbench check` adds the ranks' sums up.
"""

from abc import ABC, abstractmethod

from torch import Tensor

from optbench.block_sums import weight_slot
from optbench.whole_tensor import sum_of_squares


class ShardSums(ABC):
    """Each rule that reaches over the tensor has a subclass, which is made before the update from
    the state, the gradient and a BlockStep."""

    def __init__(self, state: dict[str, Tensor]) -> None:
        self.weights = sum_of_squares(state[weight_slot(state)])
        self.arrays: dict[str, Tensor] = {}  # by the first part of their keys in the file

    @abstractmethod
    def finish(self, state: dict[str, Tensor]) -> dict[str, float] | None:
        """The entry `sums` of a trace, or None if they cannot be had. `state` is the new one."""
