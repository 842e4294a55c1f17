"""The names of a Trainer's parameters, which optimizer.pt knows only by their indices.

The model is built on the meta device from config.json, by transformers' own class of that name,
and its parameters are grouped as Trainer groups them.
"""

import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from optbench.checkpoints.arrays import Shape
from optbench.checkpoints.index import Index
from optbench.checkpoints.low_bit import UnreadableError, decoded
from optbench.checkpoints.optimizer_state import Groups, Member, shape_implied
from optbench.checkpoints.state_dicts import Weights
from optbench.models.building import NotBuiltError, configuration, model_class, without_weights

_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|\.|_)norm($|\.)")
# What decides which tensors an adapter has. Others of PEFT's keys name modules to import.
_LORA_KEYS = (
    "r target_modules exclude_modules modules_to_save bias use_dora lora_bias rank_pattern"
    " layers_to_transform layers_pattern fan_in_fan_out task_type"
)


class NoNamesError(Exception):
    """The message says why the names cannot be proved."""


def _built(config: dict[str, Any], adapter: dict[str, Any] | None) -> torch.nn.Module:
    kind = model_class(config["architectures"][0])
    if "auto_map" in config:
        raise NotBuiltError("the model may have been built by its own code, which is not run")
    model = kind(configuration(kind.config_class, config))
    if adapter is None:
        return model
    import peft

    settings = {key: adapter[key] for key in _LORA_KEYS.split() if key in adapter}
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def _model(config: dict[str, Any], adapter: dict[str, Any] | None) -> torch.nn.Module:
    try:
        with without_weights():
            return _built(config, adapter)
    except NotBuiltError as error:
        raise NoNamesError(str(error)) from None


def _grouped(model: torch.nn.Module) -> list[list[tuple[str, Shape]]]:
    """The parameters that decay, and the others."""
    modules = model.named_modules(remove_duplicate=False)
    norms = tuple(f"{name}." for name, part in modules if isinstance(part, torch.nn.LayerNorm))
    groups: list[list[tuple[str, Shape]]] = [[], []]
    for name, param in model.named_parameters():
        if param.requires_grad:
            is_spared = name.startswith(norms) or bool(_NO_DECAY.search(name.lower()))
            groups[is_spared].append((name, tuple(param.shape)))
    return groups


def _cached_config(adapter: dict[str, Any]) -> Path | None:
    """The base model's, if the adapter names a model of the Hub that is in the local cache. A path
    that the adapter gives is not followed."""
    name = adapter.get("base_model_name_or_path")
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)):
        return None
    try:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(name, "config.json")
    except (ImportError, ValueError):
        return None
    return Path(found) if isinstance(found, str) else None


def _configurations(index: Index, folder: Path) -> tuple[dict[str, Any], dict[str, Any] | None]:
    path, adapter = folder / "config.json", None
    if (folder / "adapter_config.json").exists():
        adapter = index.open(folder / "adapter_config.json").json()
        if adapter.get("peft_type") != "LORA":
            raise NoNamesError("its adapter is not a LoRA")
        path = path if path.exists() else _cached_config(adapter) or path
    if not path.exists():
        raise NoNamesError(f"the folder lacks the {'base ' * bool(adapter)}model's config.json")
    return index.open(path).json(), adapter


def _saved_name(name: str, weights: Weights) -> str:
    """PEFT saves a parameter without the adapter's name."""
    return name if name in weights else re.sub(r"(\.modules_to_save)?\.default\b", "", name)


def _shape_in(state: dict[str, Any]) -> Shape | None:
    try:
        return shape_implied(decoded(state))
    except UnreadableError:
        return None


def name_members(index: Index, folder: Path, groups: Groups, weights: Weights) -> None:
    """Changes nothing unless every group's length and every shape agree with the model's."""
    config, adapter = _configurations(index, folder)
    if len(groups) != 2:
        raise NoNamesError(f"Trainer makes 2 groups, and this optimizer has {len(groups)}")
    expected = _grouped(_model(config, adapter))
    pairs: list[tuple[Member, tuple[str, Shape]]] = []
    for number, ((_, members), own) in enumerate(zip(groups, expected, strict=True)):
        if len(members) != len(own):
            raise NoNamesError(
                f"group {number} has {len(members)} parameters, where Trainer would give it"
                f" {len(own)}; some may have been frozen"
            )
        pairs += zip(members, own, strict=True)
    theirs, ours = str(config.get("transformers_version")), metadata.version("transformers")
    for member, (name, shape) in pairs:
        if _shape_in(member.state) in (None, shape):
            continue
        misfit = f"the state of {member.name} does not have the shape of {name}"
        # Where the saved weight bears the configuration out, a resume would give it that state.
        if getattr(weights.get(_saved_name(name, weights)), "shape", None) == shape:
            if theirs == ours:
                index.missing.append(f"{misfit}, so that weight's own state is not in its place")
            else:
                why = f"{misfit}, unless transformers {theirs:.20} had another order than {ours}"
                index.unread.append(("the order of the optimizer's state", why))
        raise NoNamesError(misfit)
    for member, (name, shape) in pairs:
        member.name, member.is_exact, member.shape = name, True, shape
        if (saved := _saved_name(name, weights)) in weights:
            weights[name] = weights.pop(saved)
    if theirs != ours and adapter is None:
        index.notes.append(
            f"the names follow the order of the model's parameters in transformers {ours}, and"
            f" {theirs:.20} wrote the checkpoint"
        )
