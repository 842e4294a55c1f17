"""Import this before megatron.core. Its models, schedules, buffers and optimizers then run on CPUs.

It answers Megatron's requests for a GPU, and supplies two kernels that only Apex has.
"""

import contextlib
import functools
import logging
import sys
import types
import warnings
from unittest import mock

import torch
import torch._dynamo


def _with_cpu_for_cuda(function):
    def is_cuda(value):
        return isinstance(value, str | torch.device) and str(value).startswith("cuda")

    @functools.wraps(function)
    def call(*args, **kwargs):
        kwargs.pop("pin_memory", None)
        args = ["cpu" if is_cuda(value) else value for value in args]
        return function(*args, **{k: "cpu" if is_cuda(v) else v for k, v in kwargs.items()})

    return call


class _Stream:
    """Also an event. All work on a CPU is in order, so there is nothing to wait for."""

    def __init__(self, *args, **kwargs):
        pass

    def _nothing(self, *args, **kwargs):
        return self

    wait = wait_stream = wait_event = record = record_event = synchronize = _nothing


def _type_as_on_gpu(tensor, *args, plain=torch.Tensor.type, **kwargs):
    """The optimizers tell dtypes apart by names such as torch.cuda.HalfTensor."""
    result = plain(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def _all_to_all(*args, plain=torch.distributed.all_to_all_single, **kwargs):
    """The experts' dispatcher makes lists of its sizes only when it copies them from a GPU."""
    lists = {key: v.tolist() for key, v in kwargs.items() if "sizes" in key and torch.is_tensor(v)}
    return plain(*args, **kwargs | lists)


def _accumulate_weight_gradient(inputs, output_grad, main_grad):
    main_grad += (output_grad.flatten(0, -2).T @ inputs.flatten(0, -2)).to(main_grad.dtype)


def _layer_norm(config, hidden_size, eps=1e-5, **_):
    """PyTorch's, marked for sequence parallelism as Apex's is. Megatron refuses the combination."""
    norm = torch.nn.LayerNorm(hidden_size, eps)
    for param in norm.parameters():
        param.sequence_parallel = config.sequence_parallel
    return norm


def _with_unpinned_on_gpu(split):
    """CPU offload copies only tensors on a GPU. It pins each copy, which tells them apart."""

    def call(*args):
        pinned = {}
        pin = lambda tensor: pinned.setdefault(id(tensor), tensor)  # noqa: E731
        is_cuda = property(lambda tensor: id(tensor) not in pinned)
        with mock.patch.multiple(torch.Tensor, is_cuda=is_cuda, pin_memory=pin):
            return split(*args)

    return call


for _name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
    setattr(torch, _name, _with_cpu_for_cuda(getattr(torch, _name)))
torch.Tensor.to = _with_cpu_for_cuda(torch.Tensor.to)
torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
torch.Tensor.type = _type_as_on_gpu
torch.distributed.all_to_all_single = _all_to_all
torch.cuda.current_device = lambda: "cpu"
torch.cuda.Stream = torch.cuda.current_stream = _Stream
torch.cuda.stream = contextlib.nullcontext
torch.cuda.synchronize = lambda *args: None
torch.cuda.is_current_stream_capturing = lambda: False
sys.modules["fused_weight_gradient_mlp_cuda"] = types.ModuleType("fused_weight_gradient_mlp_cuda")
sys.modules["fused_weight_gradient_mlp_cuda"].wgrad_gemm_accum_fp32 = _accumulate_weight_gradient

# Megatron imports Triton and compiles its fusions unconditionally, and warns of all that it lacks.
_TRITON = ("triton", "triton.language")
sys.modules.update({name: mock.MagicMock(__version__="3.0.0", __spec__=None) for name in _TRITON})
# Megatron has no Muon unless it can import this too, which is newer than the package's release.
sys.modules["emerging_optimizers.legacy_soap"] = mock.MagicMock()
warnings.filterwarnings("ignore", module="megatron")
warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")
logging.getLogger("megatron").setLevel(logging.ERROR)
torch.compile = lambda function=None, **_: function or (lambda later: later)
import megatron.core.models.gpt.gpt_layer_specs  # noqa: E402
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm  # noqa: E402
from megatron.core.optimizer import HybridDeviceOptimizer  # noqa: E402

for _name in _TRITON:
    del sys.modules[_name]
WrappedTorchNorm.__new__ = lambda _kind, *args, **kwargs: _layer_norm(*args, **kwargs)
megatron.core.tensor_parallel.get_cuda_rng_tracker = mock.MagicMock()
HybridDeviceOptimizer._get_sub_optimizer_param_groups = _with_unpinned_on_gpu(
    HybridDeviceOptimizer._get_sub_optimizer_param_groups
)
for _name in ("get_cuda_rng_tracker", "_get_cuda_rng_state", "_set_cuda_rng_state"):
    setattr(megatron.core.tensor_parallel.random, _name, mock.MagicMock())
