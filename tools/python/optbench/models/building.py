"""Builds a model on the meta device, by transformers' own classes and with no network.

No Auto class is asked to load anything, so the code that a config.json names is never imported.
"""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_MOST_MODULES = 500_000
# These name code to import or to fetch.
_UNSAFE = re.compile(
    r"auto_map|trust_remote_code|quantization_config|custom_pipelines|_.*|.*_implementation"
)
# The C++ program's spellings of the numbers that JSON lacks.
_NONFINITE = ("inf", "-inf", "nan")


class NotBuiltError(Exception):
    """The message says why the model cannot be built."""


def _settings(value: Any) -> Any:
    """A config's values without the unsafe keys, and with infinities and NaNs as numbers."""
    if isinstance(value, list):
        return [_settings(item) for item in value]
    if not isinstance(value, dict):
        return float(value) if value in _NONFINITE else value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {key: _settings(item) for key, item in value.items() if not _UNSAFE.fullmatch(key)}


def configuration(config_class: Any, config: dict[str, Any]) -> Any:
    return config_class.from_dict(_settings(config), attn_implementation="eager")


def model_class(name: Any) -> Any:
    import transformers

    is_class = name in dir(transformers) and name[0].isupper()
    kind: Any = getattr(transformers, name) if is_class else None
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise NotBuiltError(f"transformers has no {name!s:.80}, and a model's own code is not run")
    return kind


@contextmanager
def without_weights() -> Iterator[None]:
    """Modules that are made within this take no memory, and any failure is a NotBuiltError.

    transformers must not be imported before this, since it reads the two variables only once.
    """
    os.environ |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"}
    budget = iter(range(_MOST_MODULES))

    def count(*_arguments: Any) -> None:
        if next(budget, None) is None:
            raise NotBuiltError(f"config.json asks for over {_MOST_MODULES} modules")

    hook = torch.nn.modules.module.register_module_module_registration_hook(count)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import transformers

            transformers.logging.set_verbosity_error()
            with torch.device("meta"):
                yield
    except NotBuiltError:
        raise
    except Exception as error:
        why = " ".join(str(error).split())
        raise NotBuiltError(
            f"the model cannot be built ({type(error).__name__}: {why:.200})"
        ) from None
    finally:
        hook.remove()
