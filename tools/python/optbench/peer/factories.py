"""Makes each subject's optimizer."""

import dis
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from optbench.peer.case import DTYPES, NUMBERS, USUAL_FLAGS, Case, UnsupportedError

Groups = list[dict[str, Any]]

TORCH_MODES = {
    "torch": {"foreach": False},
    "torch-foreach": {"foreach": True},
    "torch-fused": {"fused": True},
    "torch-mixed": {"fused": True},
}


def _arguments(case: Case, takes: set[str] | None = None, has_sgd: bool = True) -> dict[str, Any]:
    """The numbers, and the flags that are not as usual. It must take each of those."""
    settings = case.settings
    flags = {
        key: settings[key]
        for key, usual in USUAL_FLAGS.items()
        if settings.get(key, usual) != usual
    }
    if settings["optimizer"] == "sgd" and not has_sgd:
        raise UnsupportedError("it has no SGD")
    for key, value in flags.items():
        if takes is not None and key not in takes:
            raise UnsupportedError(f"it has no {key}={value}")
    numbers = {
        key: tuple(settings[key]) if key == "betas" else settings[key]
        for key in NUMBERS
        if key in settings
    }
    return numbers | flags


def _torch(case: Case, groups: Groups) -> Any:
    arguments = _arguments(case, set(USUAL_FLAGS) - {"bias_correction"})
    kind = torch.optim.AdamW if arguments.pop("decoupled_weight_decay", True) else torch.optim.Adam
    if case.settings["optimizer"] == "sgd":
        kind = torch.optim.SGD
    return kind(groups, **arguments, **TORCH_MODES[case.subject])


def _torchao(case: Case, groups: Groups) -> Any:
    module = importlib.import_module("torchao.optim")
    arguments = _arguments(case, {"amsgrad", "decoupled_weight_decay"}, has_sgd=False)
    kind = module.AdamW8bit if arguments.pop("decoupled_weight_decay", True) else module.Adam8bit
    return kind(
        groups, **arguments, bf16_stochastic_round=case.first_trained.slots["param"]["stochastic"]
    )


def _bitsandbytes(case: Case, groups: Groups) -> Any:
    module = importlib.import_module("bitsandbytes.optim")
    arguments = _arguments(case, {"decoupled_weight_decay"})
    if case.settings["optimizer"] == "sgd":
        if not arguments["momentum"]:
            raise UnsupportedError("it has no SGD without momentum")
        return module.SGD8bit(groups, **arguments)
    kind = module.AdamW8bit if arguments.pop("decoupled_weight_decay", True) else module.Adam8bit
    return kind(groups, **arguments)


def _deepspeed(case: Case, groups: Groups) -> Any:
    if case.device != "cpu":
        raise UnsupportedError("it runs on the CPU")
    module = importlib.import_module("deepspeed.ops.adam")
    arguments = _arguments(case, {"bias_correction", "decoupled_weight_decay"}, has_sgd=False)
    decoupled = arguments.pop("decoupled_weight_decay", True)
    return module.DeepSpeedCPUAdam(groups, **arguments, adamw_mode=decoupled)


def _transformer_engine(case: Case, groups: Groups) -> Any:
    if case.device != "cuda":
        raise RuntimeError("Transformer Engine needs a GPU")
    module = importlib.import_module("transformer_engine.pytorch.optimizers")
    arguments = _arguments(case, {"bias_correction", "decoupled_weight_decay"}, has_sgd=False)
    decoupled = arguments.pop("decoupled_weight_decay", True)
    dtypes: dict[str | None, Any] = {None: torch.float32, "remainder": torch.float32}
    dtypes.update([*DTYPES.items(), ("fp8", torch.uint8)])
    tensor = case.first_trained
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


@functools.cache
def _function_at(subject: str) -> Callable[..., Any]:
    file, _, name = subject.rpartition(":")
    path = Path(file).absolute()
    spec = importlib.util.spec_from_file_location(f"subject_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot load {file}")
    sys.path.insert(1, str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise ImportError(f"{file} has no function {name!r}")
    return function


def _users_arguments(case: Case) -> dict[str, Any]:
    parameters = inspect.signature(_function_at(case.subject)).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {key: value for key, value in _arguments(case).items() if takes_any or key in parameters}


def _users_own(case: Case, groups: Groups) -> Any:
    function, arguments = _function_at(case.subject), _users_arguments(case)
    try:
        return function(groups, **arguments)
    except TypeError as error:
        # It may lack a flag, or be for the other rule. Any other TypeError is a fault of its own.
        optional = _arguments(case).keys() ^ {"lr", "betas", "eps", "weight_decay"}
        if "argument" in str(error) and any(f"'{key}'" in str(error) for key in optional):
            raise UnsupportedError(f"it does not take these settings: {error}") from error
        raise


FACTORIES: dict[str, Callable[[Case, Groups], Any]] = {
    **dict.fromkeys(TORCH_MODES, _torch),
    "torchao-8bit": _torchao,
    "bitsandbytes-8bit": _bitsandbytes,
    "deepspeed-cpu": _deepspeed,
    "te": _transformer_engine,
}


def make_optimizer(case: Case, groups: Groups) -> Any:
    if len({group["optimizer"] for group in case.groups}) > 1:
        raise UnsupportedError("it has no chains of optimizers")
    return FACTORIES.get(case.subject, _users_own)(case, groups)


def _passes_settings_on(function: Callable[..., Any]) -> bool:
    """Whether it makes a call with `**`, as `return MyAdam(groups, **settings)` does."""
    if not inspect.isfunction(function):
        return True
    return any(step.opname == "CALL_FUNCTION_EX" for step in dis.get_instructions(function))


def takes_setting(case: Case, key: str, make_groups: Callable[[], Groups]) -> bool:
    """Whether the factory accepted the case's value, so that the optimizer must have it.

    A factory such as `make(groups, lr, **unused)` is given every setting, and takes one. It shows
    that by passing none on, and by making the same optimizer without the setting.
    """
    if case.subject in FACTORIES:
        return key in _arguments(case)
    function, arguments = _function_at(case.subject), _users_arguments(case)
    if key not in arguments:
        return False
    if key in inspect.signature(function).parameters or _passes_settings_on(function):
        return True
    others = {name: value for name, value in arguments.items() if name != key}
    try:
        made = [function(make_groups(), **given).param_groups[0] for given in (arguments, others)]
    except Exception:
        return True
    return bool(made[0].get(key) != made[1].get(key))


def is_users_own(case: Case) -> bool:
    return case.subject not in FACTORIES


def keeps_own_masters(case: Case) -> bool:
    return case.subject == "te"
