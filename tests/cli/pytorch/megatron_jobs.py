"""A small GPT, trained by Megatron Core's own schedules and optimizers on CPU ranks.

As a script it runs one job, given as the JSON of a Job's fields, with no recorder of its own.
"""

import copy
import gc
import json
import os
import re
import signal
import sys
import tempfile
import traceback
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import megatron_without_gpu  # noqa: F401

# isort: split
import megatron_bugs
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.layer_wise_optimizer import configure_ddp_for_layer_wise_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

VOCABULARY, LENGTH, BATCH, MICROBATCHES = 32, 8, 8, 2
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MOST_SECONDS = 300


@dataclass
class Job:
    ranks: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int | None = None
    virtual: int | None = None
    instances: int = 0  # of the distributed optimizer; 0 for the plain one
    dtype: str = "fp32"
    tied: bool = False
    steps: int = 4
    resumes_at: int | None = None  # the step before which it saves, builds all anew, and loads
    # With this, it saves a distributed checkpoint there at its end, or resumes from one that is.
    checkpoint: str | None = None
    frozen: str | None = None  # a pattern for the names that the first pipeline stage freezes
    bug: str | None = None  # a function of megatron_bugs
    # Further fields of TransformerConfig, DistributedDataParallelConfig and OptimizerConfig.
    model: dict = field(default_factory=dict)
    ddp: dict = field(default_factory=dict)
    optimizer: dict = field(default_factory=dict)


class Trainer:
    def __init__(self, job):
        self.job = job
        precision = {name: job.dtype == name for name in ("bf16", "fp16")}
        precision["params_dtype"] = DTYPES[job.dtype]
        self.config = self._model_config(precision)
        torch.manual_seed(1)
        self.chunks = [self._chunk(n) for n in (range(job.virtual) if job.virtual else [None])]
        settings = {"lr": 1e-2, "min_lr": 1e-3, "weight_decay": 0.1, "adam_beta2": 0.95}
        settings |= {"clip_grad": 0.3, "initial_loss_scale": 2.0**10, "hysteresis": 1}
        settings |= {"use_distributed_optimizer": job.instances > 0}
        config = OptimizerConfig(**precision, **settings | job.optimizer)
        self.optimizer = get_megatron_optimizer(config, self.chunks)
        self.scheduler = OptimizerParamScheduler(
            self.optimizer, 1e-3, 1e-2, 1e-3, 2, 20, "cosine", 0.1, 0.1, 20, "constant"
        )
        self.config.finalize_model_grads_func = finalize_model_grads
        self.config.grad_scale_func = self.optimizer.scale_loss
        if job.ddp.get("overlap_grad_reduce"):
            pauses = [chunk.no_sync for chunk in self.chunks]
            self.config.no_sync_func = pauses if job.virtual else pauses[0]
        if job.bug:
            getattr(megatron_bugs, job.bug)(self)

    def _model_config(self, precision):
        job = self.job
        settings = {"num_layers": 4 if job.virtual else 2, "hidden_size": 16}
        settings |= {"num_attention_heads": 4, "hidden_dropout": 0, "attention_dropout": 0}
        return TransformerConfig(
            use_cpu_initialization=True,
            tensor_model_parallel_size=job.tp,
            pipeline_model_parallel_size=job.pp,
            virtual_pipeline_model_parallel_size=job.virtual,
            expert_model_parallel_size=job.ep,
            expert_tensor_parallel_size=job.etp,
            pipeline_dtype=precision["params_dtype"],
            deallocate_pipeline_outputs=job.pp > 1,
            activation_func=torch.nn.functional.silu,
            **precision,
            **settings | job.model,
        )

    def _chunk(self, stage):
        job, config = self.job, self.config
        model = GPTModel(
            config,
            get_gpt_layer_local_spec(config.num_moe_experts, qk_layernorm=config.qk_layernorm),
            VOCABULARY,
            LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(False, stage),
            post_process=parallel_state.is_pipeline_last_stage(False, stage),
            share_embeddings_and_output_weights=job.tied,
            vp_stage=stage,
        )
        for name, param in model.named_parameters() if job.frozen and model.pre_process else ():
            param.requires_grad = not re.search(job.frozen, name)
        settings = {
            "use_distributed_optimizer": job.instances > 0,
            "num_distributed_optimizer_instances": max(job.instances, 1),
            "grad_reduce_in_fp32": job.dtype == "bf16",
        }
        ddp = DistributedDataParallelConfig(**settings | job.ddp)
        model = model if job.dtype == "fp32" else Float16Module(config, model)
        if not (job.instances and job.optimizer.get("optimizer") == "muon"):
            return DistributedDataParallel(config, ddp, model, disable_bucketing=bool(stage))
        lay_out = configure_ddp_for_layer_wise_optimizer(
            [model], ddp, use_layer_wise_distributed_optimizer=True
        )
        size = parallel_state.get_data_parallel_world_size()
        layout = lay_out(list(model.parameters()), None, size, ddp)
        return DistributedDataParallel(config, ddp, model, full_param_layout=layout)

    def _forward(self, batches, model):
        tokens = next(batches)
        positions = torch.arange(LENGTH).expand(len(tokens), LENGTH)
        future = torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()
        output = model(tokens[:, :-1], positions, future, labels=tokens[:, 1:].contiguous())
        return output, lambda losses: (losses.float().sum(), torch.tensor(losses.numel()).int(), {})

    def clear(self):
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()

    def step(self, number):
        """Every layout gets the same batch. Attention across context-parallel ranks needs a GPU,
        so those get sequences of their own."""
        generator = torch.Generator().manual_seed(number)
        batch = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator)
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        own = batch.chunk(group.size())[group.rank()].chunk(MICROBATCHES)
        batches = [iter(own) for _ in self.chunks]
        self.clear()
        get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=batches if self.job.virtual else batches[0],
            model=self.chunks,
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=len(own[0]),
        )
        if self.optimizer.step()[0]:
            self.scheduler.step(1)

    def save(self, folder):
        if self.job.instances:
            self.optimizer.save_parameter_state(self._shards_file(folder))
            dist.barrier()
        parts = [*self.chunks, self.optimizer, self.scheduler]
        return copy.deepcopy([part.state_dict() for part in parts])

    def load(self, saved, folder):
        for chunk, weights in zip(self.chunks, saved, strict=False):
            chunk.load_state_dict(weights)
        self.load_optimizer(saved[-2], folder)
        self.scheduler.load_state_dict(saved[-1])

    def load_optimizer(self, state, folder):
        self.optimizer.load_state_dict(state)
        if self.job.instances and folder:
            self.optimizer.load_parameter_state(self._shards_file(folder))
        self.part_counts()

    def part_counts(self):
        """Works around a defect: a load leaves all tensors of a distributed AdamW one count."""
        for member in self.optimizer.chained_optimizers:
            for state in member.optimizer.state.values():
                if "step" in state:
                    state["step"] = state["step"].clone()

    def sharded_state(self, is_loading=False):
        (chunk,) = self.chunks
        metadata = {"distrib_optim_sharding_type": "fully_reshardable"}
        model = chunk.module.sharded_state_dict()
        optimizer = self.optimizer.sharded_state_dict(
            model, is_loading=is_loading, metadata=metadata
        )
        return {"model": model, "optimizer": optimizer, "scheduler": self.scheduler.state_dict()}

    def load_checkpoint(self):
        # Megatron describes the state to load from the one that exists, and AdamW has none yet.
        inner = self.optimizer.optimizer
        for param in self.optimizer.get_parameters():
            moments = {slot: torch.zeros_like(param) for slot in ("exp_avg", "exp_avg_sq")}
            inner.state[param] = moments | {"step": torch.tensor(0.0)}
        state = dist_checkpointing.load(self.sharded_state(is_loading=True), self.job.checkpoint)
        self.part_counts()
        self.chunks[0].load_state_dict(state["model"])
        self.load_optimizer(state["optimizer"], None)
        self.scheduler.load_state_dict(state["scheduler"])

    def _shards_file(self, folder):
        return f"{folder}/shards-{parallel_state.get_model_parallel_group().rank()}.pt"


def _train(job, rank, folder, record):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # unittest shows every warning again, and Megatron has several for each model.
    warnings.filterwarnings("ignore", module="megatron|torch.distributed")
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=job.ranks)
    parallel_state.initialize_model_parallel(
        job.tp,
        job.pp,
        job.virtual,
        context_parallel_size=job.cp,
        expert_model_parallel_size=job.ep,
        expert_tensor_parallel_size=job.etp,
        num_distributed_optimizer_instances=max(job.instances, 1),
    )
    trainer = Trainer(job)
    recorder = record(trainer)
    is_restart = job.checkpoint and any(Path(job.checkpoint).iterdir())
    if is_restart:
        trainer.load_checkpoint()
    for number in range(1, job.steps + 1):
        if number == job.resumes_at:
            saved = trainer.save(folder)
            if recorder:
                recorder.close()
            trainer = Trainer(job)
            recorder = record(trainer)
            trainer.load(saved, folder)
        trainer.step(number)
    if job.checkpoint and not is_restart:
        dist_checkpointing.save(trainer.sharded_state(), job.checkpoint)
    weights = [param.detach().clone() for chunk in trainer.chunks for param in chunk.parameters()]
    torch.save(weights, f"{folder}/weights-{rank}.pt")
    dist.barrier()


def run(job, folder, record=lambda trainer: None, begin=lambda: None):
    """Forks the ranks, since importing Megatron takes far longer than a job. Each calls `begin`,
    and then `record` with each Trainer that it makes. Returns all ranks' final weights."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    # Otherwise each rank's garbage collector would copy all the memory that it shares.
    gc.freeze()
    running = set()
    for rank in range(job.ranks):
        if process := os.fork():
            running.add(process)
            continue
        status = 1
        try:
            signal.alarm(MOST_SECONDS)
            begin()
            _train(job, rank, folder, record)
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            # Gloo's threads can abort an interpreter that is shutting down.
            os._exit(status)
    while running:
        process, status = os.wait()
        running.remove(process)
        if status:
            for other in running:
                os.kill(other, signal.SIGKILL)
                os.waitpid(other, 0)
            raise RuntimeError(f"a rank of {job} failed")
    return [w for rank in range(job.ranks) for w in torch.load(f"{folder}/weights-{rank}.pt")]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run(Job(**json.loads(sys.argv[1])), scratch)
