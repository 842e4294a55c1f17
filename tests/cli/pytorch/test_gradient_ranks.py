"""Watched jobs on two CPU ranks: PyTorch's own parallelism, and a job's own."""

import contextlib

import torch
import torch.distributed as dist
from optbench.trace_file import SavedStep
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters
from torch.optim import AdamW
from training import loss_of, network, train
from watched_jobs import WatchTest

MEAN = "the gradient's scale (0.5 times the sum of {} on each of 2 ranks: averaged over 2 ranks)"


def seeded(model):
    torch.manual_seed(1 + dist.get_rank())
    return model


def ddp(synced=(3,), hook=None, make_optimizer=AdamW):
    model = seeded(DistributedDataParallel(network()))
    if hook:
        model.register_comm_hook(None, hook)
    optimizer = make_optimizer(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        for number in (1, 2, 3):
            with contextlib.nullcontext() if number in synced else model.no_sync():
                loss_of(model).backward()
        clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()


def fsdp(spoil=None):
    model, mesh = seeded(network()), init_device_mesh("cpu", (2,))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    # The root keeps its own weights gathered until the backward pass.
    for module in (model[2], model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    if spoil:
        spoil(model)
    optimizer = AdamW(model.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        for number in (1, 2):
            model.set_requires_gradient_sync(number == 2)
            loss_of(model).backward()
        clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()


def summed(model):
    model[2].set_gradient_divide_factor(1.0)
    model[2].set_force_sum_reduction_for_comms(True)


def by_hand(reduce, seed=0):
    torch.manual_seed(seed * dist.get_rank())
    model = seeded(nn.Sequential(nn.Linear(64, 8), nn.LayerNorm(8), nn.Linear(8, 3)))
    grads = lambda: [(name, param.grad) for name, param in model.named_parameters()]  # noqa: E731
    train(model, AdamW(model.parameters()), 3, lambda _: [reduce(*entry) for entry in grads()])


def average(_name, grad):
    dist.all_reduce(grad)
    grad /= 2


class Wrappers(WatchTest):
    def test_ddp_must_reduce_after_the_last_pass(self):
        for synced in ((3,), (1, 2, 3)):
            folder = self.watched(ddp, synced, ranks=2)
            self.passes(folder, "clipping", "replicas", MEAN.format("3 backward passes"))
        self.fails(self.watched(ddp, (), ranks=2), "gradient", "rank 1 was not reduced")
        self.fails(self.watched(ddp, (2,), ranks=2), "gradient", "3 of 3 is missing from rank 1")

    def test_fsdp2_in_mixed_precision_must_average_every_layer(self):
        honest = self.watched(fsdp, ranks=2)
        self.passes(honest, "clipping", "the model's weights")
        for kind in ("step", "passes"):
            saved = SavedStep(honest / f"{kind}-000001.rank-0.safetensors")
            self.assertIn("0.weight", saved.value("tensors", {}))
        spoilt = self.watched(fsdp, summed, ranks=2)
        self.fails(spoilt, "gradient", "2.bias is summed over ranks and the rest averaged")

    def test_fsdp2_must_gather_the_new_weights(self):
        def keep_gathered(model):
            model[2].set_reshard_after_forward(False)
            model[2].set_reshard_after_backward(False)

        self.fails(self.watched(fsdp, keep_gathered, ranks=2), "model", "never")

    def test_a_hook_that_compresses_and_an_optimizer_that_deals_tensors_out(self):
        self.passes(self.watched(ddp, hook=default_hooks.fp16_compress_hook, ranks=2))
        zero = lambda params: ZeroRedundancyOptimizer(list(params), AdamW)  # noqa: E731
        self.passes(self.watched(ddp, make_optimizer=zero, ranks=2), "the model's weights")

    def test_tensor_parallelism_with_a_plain_tensor_beside_it(self):
        def job(spoils):
            model = network().append(nn.LayerNorm(3))
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
            optimizer = AdamW(model.parameters(), foreach=False)
            train(
                model,
                optimizer,
                3,
                lambda _: spoils and dist.all_reduce(model[0].bias.grad._local_tensor),
            )

        self.passes(self.watched(job, False, ranks=2), "replicas")
        self.assertEqual(
            self.failure(self.watched(job, True, ranks=2), "gradient")["failure"]["tensor"],
            "0.bias",
        )

    def test_a_pipeline_whose_stages_look_alike(self):
        def job():
            torch.manual_seed(0)
            model, rank = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), dist.get_rank()
            stage = PipelineStage(model, rank, 2, torch.device("cpu"))
            schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
            optimizer = AdamW(model.parameters())
            for _ in range(3):
                optimizer.zero_grad()
                rows = torch.randn(8, 8)
                schedule.step(target=rows) if rank else schedule.step(rows)
                optimizer.step()

        self.passes(self.watched(job, ranks=2))


class ByHand(WatchTest):
    def test_a_mean_a_sum_and_a_16_bit_reduction_pass_and_are_named(self):
        def narrow(name, grad):
            average(name, values := grad.bfloat16())
            grad.copy_(values)

        self.passes(self.watched(by_hand, average, ranks=2), MEAN.format("1 backward pass"))
        for reduce, words in (
            (lambda _, g: dist.all_reduce(g), "not averaged"),
            (narrow, "16 bits"),
        ):
            (case,) = self.passes(self.watched(by_hand, reduce, ranks=2), "replicas")
            self.assertIn(words, case["notes"][0])

    def test_a_tensor_that_is_left_out_fails_until_it_is_declared(self):
        def but_norms(name, grad):
            return name.startswith("1.") or average(name, grad)

        folder = self.watched(by_hand, but_norms, ranks=2)
        self.fails(folder, "gradient", "rank 1 was not reduced")
        self.checked(folder, "--allow", "unshared:1", "--allow", "gradient-edits:1")

    def test_ranks_that_start_apart_fail_whether_or_not_they_reduce(self):
        self.fails(self.watched(by_hand, average, 1, ranks=2), "replicas", "had parted")
        apart = self.watched(by_hand, lambda *_: None, 1, ranks=2)
        self.fails_until_allowed(apart, "replicas", "not wrapped for data parallelism")

    def test_a_flat_shard_needs_the_whole_norm_and_the_gather(self):
        def job(sums_norm=True, gathers=True):
            torch.manual_seed(0)
            model, rank = seeded(nn.Sequential(nn.Linear(64, 8), nn.Linear(8, 2))), dist.get_rank()
            parts = list(parameters_to_vector(model.parameters()).detach().chunk(2))
            optimizer = AdamW([shard := parts[rank].clone()])
            for _ in range(4):
                model.zero_grad()
                loss_of(model).backward()
                average("", flat := parameters_to_vector(p.grad for p in model.parameters()))
                own = flat.chunk(2)[rank]
                shard.grad = own * 0.01 / (flat if sums_norm else own).norm()
                optimizer.step()
                dist.all_gather(parts, shard) if gathers else parts[rank].copy_(shard)
                vector_to_parameters(torch.cat(parts), model.parameters())

        self.assertIn("the model's weights", self.checked(self.watched(job, ranks=2))["checked"])
        self.fails(self.watched(job, sums_norm=False, ranks=2), "gradient", "a norm of its own")
        self.fails(self.watched(job, gathers=False, ranks=2), "model", "never gathers it")
