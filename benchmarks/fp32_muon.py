"""A subject for rule_peers.jsonc: Muon's iteration in PyTorch's fp32 matmul.

It is Emerging-Optimizers' Muon, whose defaults are optbench's.
"""

from typing import Any

from emerging_optimizers.orthogonalized_optimizers import Muon


def make(groups: list[dict[str, Any]], lr: float, weight_decay: float, momentum: float) -> Any:
    return Muon(
        groups, lr=lr, weight_decay=weight_decay, momentum=momentum, fp32_matmul_prec="highest"
    )
