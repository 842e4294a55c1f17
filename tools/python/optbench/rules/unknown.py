"""What a trace calls every rule that optbench does not know. adapters/unknown.py records it."""

from typing import Any

from torch import Tensor

from optbench.block_sums import BlockSums, Identities, weight_slot

CLASSES: dict[tuple[str, str], Any] = {}
SUBJECTS: dict[str, Any] = {}


class Blocks(BlockSums):
    def identities(self, state: dict[str, Tensor], variants: list[str]) -> Identities:
        """Nothing holds the weight to this. It gives the totals that join adjacent steps."""
        return {weight_slot(state): (self.weight, self.zero)}
