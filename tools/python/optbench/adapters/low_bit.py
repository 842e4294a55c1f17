"""torchao and bitsandbytes, whose moments are codes under a scale for each block."""

import torch
from torch import Tensor

from optbench.adapters.adapter import Adapter, Declaration
from optbench.adapters.lookup import UnknownOptimizerError
from optbench.codebooks import (
    BITSANDBYTES_BLOCK,
    BITSANDBYTES_RESOLUTIONS,
    TORCHAO_LEAST_SCALE,
    codebook,
    minifloat_codes,
)
from optbench.placement import local
from optbench.specs import Group


class TorchaoAdapter(Adapter):
    def is_decoupled(self, group: Group) -> bool:
        return bool(self.optimizer.is_adamw)

    def state(self, param: Tensor) -> dict[str, Tensor]:
        slots = super().state(param)
        return {
            slot: values.dequantize(torch.float32) if hasattr(values, "codes") else values
            for slot, values in slots.items()
        }

    def storage(self, param: Tensor) -> dict[str, Declaration]:
        formats = {
            slot: codebook(self._codes(values), values.block_size, least_scale=TORCHAO_LEAST_SCALE)
            for slot, values in super().state(param).items()
            if hasattr(values, "codes")
        }
        if self.optimizer.bf16_stochastic_round and param.dtype == torch.bfloat16:
            formats["param"] = {"rounding": "stochastic"}
        return formats

    @staticmethod
    def _codes(values: Tensor) -> Tensor:
        return values.qmap if hasattr(values, "qmap") else minifloat_codes(values.codes.dtype)


class BitsandbytesAdapter(Adapter):
    def is_decoupled(self, group: Group) -> bool:
        return any("AdamW" in kind.__name__ for kind in type(self.optimizer).__mro__)

    def settings(self, group: Group, param: Tensor) -> Group:
        group = self.group_of(group, param)
        for option in ("max_unorm", "skip_zeros"):
            if group.get(option, getattr(self.optimizer.args, option, None)):
                raise UnknownOptimizerError(f"optbench does not know bitsandbytes' {option}")
        return super().settings(group, param)

    def group_of(self, group: Group, param: Tensor) -> Group:
        """The group, with whatever has been overridden for the tensor."""
        return group | dict(self.optimizer.mng.pid2config.get(id(param), {}))

    def state(self, param: Tensor) -> dict[str, Tensor]:
        own = self.own_state(param)
        slots = {"param": local(param)}
        for number, slot in enumerate(self.rule.moments, 1):
            if f"state{number}" not in own:
                continue
            values = local(own[f"state{number}"])
            if values.dtype == torch.uint8:
                scales = own[f"absmax{number}"].repeat_interleave(BITSANDBYTES_BLOCK)
                codes = own[f"qmap{number}"][values.reshape(-1).int()]
                values = (codes * scales[: values.numel()]).view(values.shape)
            slots[slot] = values
        return slots

    def storage(self, param: Tensor) -> dict[str, Declaration]:
        own = self.own_state(param)
        resolution = BITSANDBYTES_RESOLUTIONS.get(param.device.type, 0)
        return {
            slot: codebook(own[f"qmap{number}"], BITSANDBYTES_BLOCK, resolution=resolution)
            for number, slot in enumerate(self.rule.moments, 1)
            if f"qmap{number}" in own
        }
