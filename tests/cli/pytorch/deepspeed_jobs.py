"""Jobs on a real DeepSpeed engine over CPU ranks, and bugs that are planted in it from outside."""

import dataclasses
import gc
import logging
import math
import os
import sys
from collections.abc import Callable
from unittest import mock

os.environ["DS_ACCELERATOR"] = "cpu"
# DeepSpeed marks some functions for compiling, which would import the compiler in every job.
os.environ["TORCHDYNAMO_DISABLE"] = "1"

import deepspeed
import deepspeed.comm.torch
import optbench
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import nn

logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
# DeepSpeed would compile collectives over shared memory. Without them it uses gloo's.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
sys.modules["deepspeed.comm.comm"].init_deepspeed_backend = lambda *_: None
# It refuses fp16 on a CPU that has no instructions for it, where PyTorch is only slower.
get_accelerator().is_fp16_supported = lambda: True
# It collects garbage whenever it reports its memory, which takes seconds over all that is imported.
gc.freeze()

PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "bf16, fp32 sums": {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}},
}
ADAMW = {"lr": 0.01, "betas": [0.8, 0.95], "eps": 1e-6, "weight_decay": 0.01}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


class Network(nn.Module):
    """Its sizes are odd, so that partitions are padded and cut through tensors. The head is tied to
    the embedding, one bias is frozen, and `gain` is too short for every rank to have a part."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(23, 15)
        self.body = nn.Sequential(nn.Linear(15, 37), nn.Tanh(), nn.Linear(37, 15), nn.LayerNorm(15))
        self.head = nn.Linear(15, 23)
        self.gain = nn.Parameter(torch.ones(1))
        self.head.weight = self.embed.weight
        self.body[2].bias.requires_grad_(False)

    def forward(self, tokens):
        logits = self.head(self.body(self.embed(tokens[0]))) * self.gain
        return nn.functional.cross_entropy(logits.float(), tokens[1]) / 8


def groups_of(model):
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]


def join_ranks():
    if not dist.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world, LOCAL_SIZE=world)


@dataclasses.dataclass
class Job:
    stage: int
    precision: str = "fp32"
    zero: dict = dataclasses.field(default_factory=dict)  # more of zero_optimization
    config: dict = dataclasses.field(default_factory=dict)  # more of the configuration
    clipping: float = 0.05
    passes: int = 2
    steps: int = 4
    torch_adam: bool = True  # DeepSpeed's own Adams need a compiler
    overflows: tuple = ()  # the steps at which rank 1's loss is infinite
    model: Callable = Network
    groups: Callable = groups_of
    # Each of these gets the engine: once it is made, and after each step.
    before: Callable = lambda _engine: None
    after: Callable = lambda _engine: None

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def configuration(self):
        buckets = {"reduce_bucket_size": 600, "allgather_bucket_size": 600}
        stage_3 = {"sub_group_size": 200, "stage3_param_persistence_threshold": 20}
        adam = ADAMW | ({"torch_adam": True} if self.torch_adam else {})
        return {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": self.passes,
            "gradient_clipping": self.clipping,
            "optimizer": {"type": "AdamW", "params": adam},
            "zero_optimization": {"stage": self.stage} | buckets | stage_3 | self.zero,
            **PRECISIONS[self.precision],
            **self.config,
        }

    def engine(self):
        join_ranks()
        model = self.model()
        engine, *_ = deepspeed.initialize(
            model=model, model_parameters=self.groups(model), config=self.configuration()
        )
        self.before(engine)
        return engine

    def train(self, engine):
        for _ in range(self.steps):
            step = engine.global_steps + 1
            torch.manual_seed(100 * step + dist.get_rank())
            factor = math.inf if step in self.overflows and dist.get_rank() == 1 else 1
            for _ in range(self.passes):
                engine.backward(engine(torch.randint(23, (2, 4))) * factor)
                engine.step()
            self.after(engine)

    def __call__(self):
        self.train(self.engine())

    def recorded(self, folder, target=lambda engine: engine):
        engine = self.engine()
        with optbench.record(target(engine), engine, folder):
            self.train(engine)


def wrap(owner, name, around):
    """Replaces a method with `around`, which gets the original and then the arguments."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: around(original, *args, **kwargs))


def disable(owner, name):
    setattr(owner, name, lambda *_args, **_kwargs: None)


def at_step(number, action):
    """For a job's `after`."""
    return lambda engine: engine.global_steps == number and action(engine)


def mend_stage_0(engine):
    """For a job's `before`. In fp16 at stage 0, the engine fails to scale the loss."""
    if engine.zero_optimization_stage() == 0:
        wrap(
            engine, "backward", lambda backward, loss: backward(loss * engine.optimizer.loss_scale)
        )


# Each of the following is for a job's `before`, and plants one bug.


def lose_a_pass(engine):
    """The first pass of each step is dropped on its way into the accumulated gradient."""

    def drop(param):
        if not engine.is_gradient_accumulation_boundary():
            param.grad.zero_()

    for param in engine.parameters():
        if param.requires_grad:
            param.register_post_accumulate_grad_hook(drop)


def _during(engine, method, **collectives):
    """Replaces some of DeepSpeed's collectives while a method of the engine runs."""

    def around(original, *args, **kwargs):
        with mock.patch.multiple(deepspeed.comm, **collectives):
            return original(*args, **kwargs)

    wrap(engine, method, around)


def _reduce_with(engine, all_reduce):
    def reduce_scatter(part, whole, **_options):
        all_reduce(whole := whole.clone())
        part.copy_(whole.chunk(dist.get_world_size())[dist.get_rank()])

    _during(engine, "backward", all_reduce=all_reduce, reduce_scatter_fn=reduce_scatter)


def skip_the_reduction(engine):
    _reduce_with(engine, lambda *_args, **_options: None)


def sum_over_ranks(engine):
    """DeepSpeed divides each rank's gradient before it adds them up, and this undoes that."""
    _reduce_with(engine, lambda values, **_: dist.all_reduce(values.mul_(dist.get_world_size())))


def skip_the_clipping(engine):
    engine.optimizer.clip_grad = 0.0
    engine.clip_fp32_gradients = lambda: torch.nn.utils.get_total_norm(
        [param.grad for param in engine.parameters() if param.requires_grad]
    )


def keep_the_norm_local(engine):
    _during(engine, "step", all_reduce=lambda *_args, **_options: None)


def skip_the_gather(engine):
    disable(sys.modules[type(engine.optimizer).__module__], "all_gather_dp_groups")


def skip_a_group(engine):
    """Under ZeRO-3, a sub-group."""
    wrap(engine.optimizer, "_optimizer_step", lambda step, number: number == 1 or step(number))


def leave_a_partition_stale(engine):
    """ZeRO-3 does not copy one sub-group's master back."""
    name = "_reassign_or_swap_out_partitioned_parameters"
    wrap(engine.optimizer, name, lambda copy, number: number == 1 or copy(number))


def never_unscale(engine):
    disable(engine.optimizer, "unscale_and_clip_grads")


if __name__ == "__main__":
    # One rank of an unchanged job, from the stage, the rank and the ranks' meeting place.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=int(sys.argv[2]), world_size=2)
    Job(int(sys.argv[1]), "bf16")()
    dist.barrier()
