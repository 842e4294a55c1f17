"""Adam and AdamW."""

import math
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from optbench.adapters.adapter import ApexStyleAdapter, TorchAdapter
from optbench.adapters.low_bit import BitsandbytesAdapter, TorchaoAdapter
from optbench.adapters.nvidia import ApexAdapter, TransformerEngineAdapter
from optbench.block_sums import BlockSums, Identities, Sums, summed, weight_slot
from optbench.peer import flash
from optbench.peer.case import TORCH_MODES, Case, Groups, UnsupportedError
from optbench.peer.compiled import compile_step, keep_vector_code
from optbench.specs import DTYPES

CLASSES = {
    ("torch", "Adam"): TorchAdapter,
    ("torch", "AdamW"): TorchAdapter,
    ("torchao", "_AdamBase"): TorchaoAdapter,
    ("bitsandbytes", "adam"): BitsandbytesAdapter,
    ("deepspeed", "DeepSpeedCPUAdam"): ApexStyleAdapter,
    ("deepspeed", "FusedAdam"): ApexStyleAdapter,
    ("apex", "FusedAdam"): ApexAdapter,
    ("transformer_engine", "FusedAdam"): TransformerEngineAdapter,
}

# Each of torchao's subjects, with its classes for a decoupled and for a coupled decay.
TORCHAO_CLASSES = {
    "torchao-8bit": ("AdamW8bit", "Adam8bit"),
    "torchao-fp8": ("AdamWFp8", "AdamFp8"),
    "torchao-bf16": ("_AdamW", None),
}


class Blocks(BlockSums):
    def identities(self, state: dict[str, Tensor], variants: list[str]) -> Identities:
        rule, (beta1, beta2) = self.settings, self.settings["betas"]
        second = "max_exp_avg_sq" if rule["amsgrad"] else "exp_avg_sq"
        # Such a step fails for its settings, or for the state that it lacks.
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1 and {"exp_avg", second} <= state.keys()):
            return {}
        lr, eps, c = rule["lr"], rule["eps"], 1.0
        decay = rule["weight_decay"] if rule["decoupled_weight_decay"] else 0
        if rule["bias_correction"] and "no-bias-correction" not in variants:
            lr, c = lr / (1 - beta1**self.t), 1 / math.sqrt(1 - beta2**self.t)
            eps *= c if "tensorflow-eps" in variants else 1

        def terms(m: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            ratio = m / v.sqrt().mul_(c).add_(eps)
            return ratio, ratio.abs()

        direction = Sums(*summed(terms, state["exp_avg"], state[second]))
        return {
            "exp_avg": self.averaged("exp_avg", beta1, self.gradient.times(1 - beta1)),
            "exp_avg_sq": self.averaged("exp_avg_sq", beta2, self.square.times(1 - beta2)),
            weight_slot(state): (self.decayed(decay, variants), direction.times(-lr)),
        }


def _torch(case: Case, groups: Groups) -> Any:
    arguments = case.arguments({"amsgrad", "maximize", "decoupled_weight_decay"})
    kind = torch.optim.AdamW if arguments.pop("decoupled_weight_decay", True) else torch.optim.Adam
    if case.subject == "torch-compiled":
        return compile_step(kind(groups, **arguments), case.device)
    return kind(groups, **arguments, **TORCH_MODES[case.subject])


def _torchao(case: Case, groups: Groups) -> Any:
    module = import_module("torchao.optim")
    arguments = case.arguments({"amsgrad", "decoupled_weight_decay"})
    decoupled, coupled = TORCHAO_CLASSES[case.subject]
    name = decoupled if arguments.pop("decoupled_weight_decay", True) else coupled
    if name is None:
        raise UnsupportedError("it has no decoupled_weight_decay=False")
    keep_vector_code(case.device)
    return getattr(module, name)(
        groups, **arguments, bf16_stochastic_round=case.first_trained.slots["param"]["stochastic"]
    )


def _bitsandbytes(case: Case, groups: Groups) -> Any:
    module = import_module("bitsandbytes.optim")
    arguments = case.arguments({"decoupled_weight_decay"})
    kind = module.AdamW8bit if arguments.pop("decoupled_weight_decay", True) else module.Adam8bit
    return kind(groups, **arguments)


def _deepspeed(case: Case, groups: Groups) -> Any:
    if case.device != "cpu":
        raise UnsupportedError("it runs on the CPU")
    module = import_module("deepspeed.ops.adam")
    arguments = case.arguments({"bias_correction", "decoupled_weight_decay"})
    decoupled = arguments.pop("decoupled_weight_decay", True)
    return module.DeepSpeedCPUAdam(groups, **arguments, adamw_mode=decoupled)


def _transformer_engine(case: Case, groups: Groups) -> Any:
    if case.device != "cuda":
        raise RuntimeError("Transformer Engine needs a GPU")
    module = import_module("transformer_engine.pytorch.optimizers")
    arguments = case.arguments({"bias_correction", "decoupled_weight_decay"})
    decoupled = arguments.pop("decoupled_weight_decay", True)
    dtypes: dict[str | None, Any] = {None: torch.float32, "remainder": torch.float32}
    dtypes.update([*DTYPES.items(), ("fp8", torch.uint8)])
    tensor = case.first_trained
    for slot in tensor.slots:
        if tensor.dtype_of(slot) not in dtypes:
            raise UnsupportedError(f"it cannot keep {slot} as {tensor.dtype_of(slot)}")
    return module.FusedAdam(
        groups,
        **arguments,
        adam_w_mode=decoupled,
        use_decoupled_grad=True,
        master_weights="master" in tensor.slots,
        master_weight_dtype=dtypes[tensor.dtype_of("master")],
        store_param_remainders=tensor.dtype_of("master") == "remainder",
        exp_avg_dtype=dtypes[tensor.dtype_of("exp_avg")],
        exp_avg_sq_dtype=dtypes[tensor.dtype_of("exp_avg_sq")],
    )


SUBJECTS = {
    **dict.fromkeys(TORCH_MODES, _torch),
    "torch-compiled": _torch,
    **dict.fromkeys(TORCHAO_CLASSES, _torchao),
    "bitsandbytes-8bit": _bitsandbytes,
    "deepspeed-cpu": _deepspeed,
    "flashoptim": flash.make,
    "te": _transformer_engine,
}
