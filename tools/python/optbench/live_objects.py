"""Finds a job's objects by their class. An optimizer knows nothing of its model or its trainer."""

import functools
import gc
import sys
import weakref
from typing import Any

import torch

_frozen: "dict[int, weakref.ref[Any]]" = {}  # by id: objects that gc.freeze has hidden


def _subclasses_of(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses_of, type.__subclasses__(kind)))


def loaded_classes(*names: str) -> list[type]:
    """Each name is that of a module and a class in it. No module is imported for this."""
    parts = (name.rpartition(".") for name in names)
    kinds = (getattr(sys.modules.get(module), "__dict__", {}).get(n) for module, _, n in parts)
    return [kind for kind in kinds if kind]


def live_instances(*names: str) -> list[Any]:
    """The objects of these classes or their subclasses, in no fixed order. Each name is that of a
    module and a class in it. A module that the job has not imported has no objects, and is not
    imported. A search reads every object, so keep what it finds."""
    kinds = {kind for base in loaded_classes(*names) for kind in _subclasses_of(base)}
    if not kinds:
        return []
    # An object refers to its class. A list of all objects would hold the tuples that other threads
    # are still building, and those threads would raise SystemError.
    near = [*gc.get_referrers(*kinds), *(reference() for reference in list(_frozen.values()))]
    return list({id(found): found for found in near if type(found) in kinds}.values())


@functools.cache
def look_past_freezing() -> None:
    """gc.freeze hides all objects from the search, so they are noted just before it."""
    freeze = gc.freeze

    @functools.wraps(freeze)
    def noting() -> None:
        kinds = {k for k in _subclasses_of(object) if k.__weakrefoffset__ and k.__dictoffset__}
        kinds -= _subclasses_of(torch.Tensor) | _subclasses_of(type) | {type(noting)}
        _frozen.update({id(x): weakref.ref(x) for x in gc.get_objects() if type(x) in kinds})
        freeze()

    gc.freeze = noting
