"""Defects of DeepSpeed 0.20.4, shown without optbench on one CPU rank.

Each line that this prints has what a correct engine would give, and what this one gives.
"""

import logging
import os
import sys
import tempfile
from typing import Any

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")

import deepspeed
import deepspeed.comm.torch
import torch
from deepspeed.accelerator import get_accelerator

SGD = {"type": "SGD", "params": {"lr": 0.125}}
ENABLED = {"enabled": True}


def engine_with(stage: int, optimizer: dict[str, Any] = SGD, **config: Any) -> Any:
    """The model is one weight of 1, and its gradient is always 0.5."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    config |= {
        "train_batch_size": 1,
        "optimizer": optimizer,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 100},
        "zero_allow_untested_optimizer": True,
    }
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def weight_after_step(engine: Any) -> float:
    engine.backward(engine(torch.full((1, 1), 0.5, dtype=engine.module.weight.dtype)).float().sum())
    engine.step()
    with deepspeed.zero.GatheredParameters(engine.module.weight):
        return float(engine.module.weight.item())


def show(defect: str, expected: float, actual: float) -> None:
    print(f"{defect}: expected {expected:.4g}, got {actual:.4g}")


def never_scales_the_loss() -> None:
    engine = engine_with(0, fp16=ENABLED | {"loss_scale": 64})
    show("ZeRO-0, an update in fp16", 1 / 16, 1 - weight_after_step(engine))


def unscales_by_the_next_scale(stage: int) -> None:
    engine = engine_with(stage, fp16=ENABLED | {"initial_scale_power": 8, "loss_scale_window": 2})
    weights = [1.0]
    while engine.optimizer.loss_scale == 256:
        weights.append(weight_after_step(engine))
    show(f"ZeRO-{stage}, the update as the loss scale doubles", 1 / 16, weights[-2] - weights[-1])


def clips_while_still_scaled(stage: int) -> None:
    engine = engine_with(stage, torch_autocast={"enabled": True, "dtype": "float16"})
    engine.optimizer.torch_autocast_gradscaler._init_scale = 1024.0  # so that nothing overflows
    show(f"ZeRO-{stage}, an update under fp16 autocast", 1 / 16, 1 - weight_after_step(engine))


def steps_before_training() -> None:
    settings = {"lr": 0.125, "weight_decay": 0.01, "adam_w_mode": False, "torch_adam": True}
    engine = engine_with(0, {"type": "Adam", "params": settings}, bf16=ENABLED)
    show("ZeRO-0, the master after initialize", 1, engine.optimizer.fp32_groups[0][0].item())


def drops_loaded_weights() -> None:
    trained, resumed = engine_with(0, bf16=ENABLED), engine_with(0, bf16=ENABLED)
    for _ in range(8):
        weight_after_step(trained)
    with tempfile.TemporaryDirectory() as folder:
        trained.save_checkpoint(folder)
        resumed.load_checkpoint(folder, load_optimizer_states=False)
    defect = "ZeRO-0, the weight a step after a load without optimizer states"
    show(defect, weight_after_step(trained), weight_after_step(resumed))


def main() -> None:
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # These three let it run on any CPU, with no compiler.
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
    vars(sys.modules["deepspeed.comm.comm"])["init_deepspeed_backend"] = lambda *_: None
    get_accelerator().is_fp16_supported = lambda: True
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    never_scales_the_loss()
    for stage in (1, 2, 3):
        unscales_by_the_next_scale(stage)
        clips_while_still_scaled(stage)
    steps_before_training()
    drops_loaded_weights()


if __name__ == "__main__":
    main()
