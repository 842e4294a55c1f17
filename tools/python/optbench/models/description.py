"""A config.json's tensors, and what the model's own plans for tp and ep say of each.

lib/workload/transformers_model.cpp reads the description.
"""

import difflib
import re
from typing import Any

import torch

from optbench.models.building import NotBuiltError, configuration, model_class, without_weights

Entry = dict[str, Any]

# For a config with no `architectures`, the first of transformers' tables that has its type decides.
_USUAL_HEADS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM")

# The dimension of a weight that each style of a tp plan cuts, counted from the end.
_OUTPUTS, _INPUTS = -2, -1
_CUTS = {
    **dict.fromkeys(("colwise", "colwise_rep", "colwise_gather_output"), _OUTPUTS),
    **dict.fromkeys(("unit_colwise", "packed_colwise", "embedding_rowwise"), _OUTPUTS),
    **dict.fromkeys(("rowwise", "rowwise_rep", "rowwise_split_input"), _INPUTS),
    **dict.fromkeys(("unit_rowwise", "packed_rowwise", "embedding_colwise"), _INPUTS),
}
_SUMMED = ("replicated_with_grad_allreduce", "sequence_parallel")
_WHOLE = ("replicate", "mla_kv_a_proj", "all_reduce", "local_params", "moe_tp_experts")
# The style of an ep plan for a tensor that stacks the experts along its first dimension.
_STACKED = "grouped_gemm"


def _config_class(config: Entry) -> Any:
    import transformers

    name, known = str(config["model_type"]), transformers.CONFIG_MAPPING
    if name in known:
        return known[name]
    lack = f"transformers {transformers.__version__} has no such type"
    if "auto_map" in config:
        raise NotBuiltError(f"{lack}, and the code that 'auto_map' names is never run")
    near = difflib.get_close_matches(name.lower(), list(known.keys()), n=1, cutoff=0.8)
    raise NotBuiltError(
        f"{lack} ({f'did you mean {near[0]!r}? ' if near else ''}a new type may need"
        " `pip install -U transformers`)"
    )


def _class_name(config: Entry) -> Any:
    from transformers.models.auto import modeling_auto

    names = config.get("architectures")
    for table in (*(f"MODEL_FOR_{head}" for head in _USUAL_HEADS), "MODEL"):
        names = names or getattr(modeling_auto, f"{table}_MAPPING_NAMES").get(config["model_type"])
    if not names:
        raise NotBuiltError("key 'architectures' must name the model's class")
    return names if isinstance(names, str) else names[0]


def _built(config: Entry) -> Any:
    config_class = _config_class(config)
    kind = model_class(_class_name(config))
    whole = configuration(config_class, config)
    # With another type's configuration, a class would take its defaults for the sizes it lacks.
    for part in (whole, whole.get_text_config()):
        if isinstance(part, kind.config_class):
            return kind(part)
    raise NotBuiltError(f"key 'architectures' names {kind.__name__}, which is of another type")


def _style(plan: dict[str, str], names: list[str]) -> str | None:
    """A rule names a parameter or its module, with * for each number. A tie has several names."""
    for name in names:
        generic = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)
        if style := plan.get(generic) or plan.get(generic.rpartition(".")[0]):
            return style
    return None


def _heads(model: Any, name: str, outputs: int) -> int:
    """How many heads a projection of Q, K or V has; 0 for any other tensor, or if unknown."""
    attention, _, projection = name.rpartition(".")[0].rpartition(".")
    if projection not in ("q_proj", "k_proj", "v_proj"):
        return 0
    size = getattr(model.get_submodule(attention), "head_dim", None)
    return outputs // size if isinstance(size, int) and size > 0 and outputs % size == 0 else 0


def _tp_keys(model: Any, name: str, shape: torch.Size, style: str | None) -> Entry:
    if style in _SUMMED:
        return {"summed": "always"}
    if style is None or style in _WHOLE or not shape:
        return {}
    if style not in _CUTS:
        return {"unknown_style": str(style)}
    if len(shape) == 1 and _CUTS[style] == _INPUTS:
        return {"summed": "with_sequence_parallel"}
    dimension = max(len(shape) + _CUTS[style], 0)
    keys = {"cut": dimension, "sections": 2 if style.startswith("packed") and len(shape) > 1 else 1}
    # The other column styles gather their outputs, so they may cut through a head.
    if style in ("colwise", "unit_colwise"):
        keys["heads"] = _heads(model, name, shape[dimension])
    return keys


def _weight_of(model: Any, getter: str) -> Any:
    try:
        module = getattr(model, getter)()
    except (NotImplementedError, AttributeError):
        return None
    return module.weight if isinstance(module, torch.nn.Embedding | torch.nn.Linear) else None


def _tensors(model: Any) -> list[Entry]:
    names: dict[torch.nn.Parameter, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        names.setdefault(param, []).append(name)
    tables = {part.weight for part in model.modules() if isinstance(part, torch.nn.Embedding)}
    first = _weight_of(model, "get_input_embeddings")
    last = _weight_of(model, "get_output_embeddings")
    tp_plan, ep_plan = (getattr(model, plan, None) or {} for plan in ("_tp_plan", "_ep_plan"))
    return [
        {
            "name": own[0],
            "shape": list(param.shape),
            "trained": param.requires_grad,
            "table": param in tables,
            "input": param is first and param in tables,
            "output": param is last,
            "stacks_experts": _style(ep_plan, own) == _STACKED,
            **_tp_keys(model, own[0], param.shape, _style(tp_plan, own)),
        }
        for param, own in names.items()
    ]


def describe(config: Entry) -> Entry:
    """Raises NotBuiltError."""
    with without_weights():
        model = _built(config)
        return {"class": type(model).__name__, "tensors": _tensors(model)}
