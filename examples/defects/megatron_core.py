"""Shows three defects of Megatron Core 0.21.0 on two CPU ranks, without optbench.

PYTHONPATH=tests/cli/pytorch python examples/defects/megatron_core.py
"""

import os
import tempfile
from typing import Any

import megatron_without_gpu  # noqa: F401

# isort: split
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import RowParallelLinear
from megatron.core.transformer import TransformerConfig


def wrapped(model: Any, **options: bool) -> Any:
    model.config = TransformerConfig(
        num_layers=1,
        hidden_size=2,
        num_attention_heads=2,
        use_cpu_initialization=True,
        tensor_model_parallel_size=2,
        sequence_parallel=True,
        num_moe_experts=2,
        expert_model_parallel_size=2,
        expert_tensor_parallel_size=1,
    )
    return DistributedDataParallel(model.config, DistributedDataParallelConfig(**options), model)


def scales_of_a_chain() -> str:
    """The dense and the expert optimizer each have a loss scaler, and the loss uses the first."""
    model = torch.nn.ParameterList(torch.zeros(1).half() for _ in range(2))
    dense, expert = model
    expert.allreduce = False
    chunk = wrapped(model)
    config = OptimizerConfig(lr=0, fp16=True, initial_loss_scale=4, hysteresis=1, clip_grad=0)
    optimizer = get_megatron_optimizer(config, [chunk])
    for factor in (torch.inf, 1):
        chunk.zero_grad_buffer()
        optimizer.scale_loss(dense * factor + expert).backward()
        finalize_model_grads([chunk])
        optimizer.step()
    grads = [param.main_param.grad.item() for param in model]
    return f"after a dense overflow, two gradients of 1 are unscaled to {grads}"


def bias_of_an_expert() -> str:
    """The ranks of a tensor-parallel group hold different experts, whose biases' gradients are
    summed as if they were one tensor under sequence parallelism."""
    config = wrapped(torch.nn.Linear(1, 1)).config
    layer = RowParallelLinear(
        2,
        2,
        config=config,
        init_method=torch.nn.init.zeros_,
        bias=True,
        input_is_parallel=True,
        skip_bias_add=True,
        is_expert=True,
    )
    chunk = wrapped(layer)
    (layer.bias.sum() * dist.get_rank()).backward()
    finalize_model_grads([chunk])
    return f"an expert's bias has a gradient of 0, and is given {layer.bias.main_grad.tolist()}"


def count_after_a_load() -> str:
    """With PyTorch's AdamW, a load gives all tensors one `step` tensor, and each adds 1 to it."""
    chunk = wrapped(
        torch.nn.ParameterList(torch.zeros(1) for _ in range(5)), use_distributed_optimizer=True
    )
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=0, use_distributed_optimizer=True), [chunk]
    )
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    group = optimizer.state_dict()["optimizer"]["param_groups"][0]
    return f"after 2 updates, the count is {group['step']:g}"


def show(rank: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    parallel_state.initialize_model_parallel(
        2, expert_model_parallel_size=2, expert_tensor_parallel_size=1
    )
    for defect in (scales_of_a_chain, bias_of_an_expert, count_after_a_load):
        seen = defect()
        if rank == 0:
            print(seen, flush=True)
    dist.barrier()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(show, (scratch,), nprocs=2, start_method="fork")
