"""Bugs to plant in a Trainer of megatron_jobs, each in a process of its own."""

import importlib
import itertools
from unittest import mock

import torch

STEP = importlib.import_module("megatron.core.optimizer.optimizer")
FINALIZE = importlib.import_module("megatron.core.distributed.finalize_model_grads")


def _nothing(*args, **kwargs):
    pass


def _scale_buckets(buffers, factor):
    for buffer in buffers:
        for bucket in buffer.buckets:
            bucket.gradient_scaling_factor *= factor


def sums_over_ranks(trainer):
    for chunk in trainer.chunks:
        _scale_buckets(chunk.buffers + chunk.expert_parallel_buffers, chunk.dp_cp_group.size())


def averages_experts_over_their_own_group(trainer):
    for chunk in trainer.chunks:
        _scale_buckets(chunk.expert_parallel_buffers, chunk.ep_group.size())


def counts_replicas_in_norm(trainer):
    STEP.tensor_parallel.param_is_not_tensor_parallel_duplicate = lambda *args, **kwargs: True


def counts_tied_embedding_twice(trainer):
    STEP.param_is_not_shared = lambda param: True


def never_clips(trainer):
    STEP.clip_grad_by_total_norm_fp32 = _nothing


def never_reduces(trainer):
    for chunk in trainer.chunks:
        chunk.finish_grad_sync = _nothing


def never_reduces_tied_embedding(trainer):
    FINALIZE._allreduce_word_embedding_grads = _nothing


def never_reduces_norms(trainer):
    FINALIZE._allreduce_non_tensor_model_parallel_grads = _nothing


def never_copies(trainer):
    for member in trainer.optimizer.chained_optimizers:
        member._copy_main_params_to_model_params = _nothing


def never_gathers(trainer):
    for chunk in trainer.chunks:
        for group in chunk.bucket_groups + chunk.expert_parallel_bucket_groups:
            group.start_param_sync = _nothing


def never_unscales(trainer):
    unscale = torch._amp_foreach_non_finite_check_and_unscale_
    torch._amp_foreach_non_finite_check_and_unscale_ = lambda grads, found, factor: unscale(
        grads, found, torch.ones_like(factor)
    )


def never_steps(trainer):
    for member in trainer.optimizer.chained_optimizers:
        member.prepare_grads = lambda: True


def never_clears(trainer):
    trainer.clear = trainer.optimizer.zero_grad


def loses_first_microbatch(trainer):
    forward, calls = trainer._forward, itertools.count()

    def clearing(batches, model):
        if next(calls) % 2:
            model.zero_grad_buffer()
        return forward(batches, model)

    trainer._forward = clearing


def steps_with_another_eps(trainer):
    inner = trainer.optimizer.chained_optimizers[0].optimizer
    step = inner.step

    def set_eps(eps):
        for group in inner.param_groups:
            group["eps"] = eps

    def wrong_step():
        set_eps(1e-6)
        step()
        set_eps(1e-8)

    inner.step = wrong_step


def ignores_beta2(trainer):
    for group in trainer.optimizer.param_groups:
        group["betas"] = (0.9, 0.999)


def resumes_without_state(trainer):
    trainer.load_optimizer = lambda *args: trainer.optimizer.reload_model_params()


def shares_one_count(trainer):
    """Not planted: this only takes the job's workaround away."""
    trainer.part_counts = _nothing


def _muons(trainer):
    inners = (getattr(link, "optimizer", None) for link in trainer.optimizer.chained_optimizers)
    return [inner for inner in inners if hasattr(inner, "tp_mode")]


def _muon_runs_with(trainer, **changes):
    """The optimizer shows the recorder one setting, and orthogonalises with another."""
    for muon in _muons(trainer):

        def orthogonalize(*args, muon=muon, original=muon.orthogonalize, **kwargs):
            with mock.patch.multiple(muon, **changes):
                return original(*args, **kwargs)

        muon.orthogonalize = orthogonalize


def muon_keeps_its_shards_apart(trainer):
    _muon_runs_with(trainer, tp_mode="blockwise")


def muon_takes_qkv_whole(trainer):
    _muon_runs_with(trainer, split_qkv=False)
