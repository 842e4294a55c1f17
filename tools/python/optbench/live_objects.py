"""Finds a job's objects by their class. An optimizer knows nothing of its model or its trainer."""

import functools
import gc
import sys
import weakref
from itertools import chain, compress, tee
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
    imported. A search takes tens of milliseconds."""
    kinds = {kind for base in loaded_classes(*names) for kind in _subclasses_of(base)}
    if not kinds:
        return []
    hidden = [found for reference in list(_frozen.values()) if type(found := reference()) in kinds]
    return list({id(found): found for found in _instances_of(kinds) + hidden}.values())


@functools.cache
def look_past_freezing() -> None:
    """gc.freeze hides all objects from the search, so they are noted just before it."""
    freeze = gc.freeze

    @functools.wraps(freeze)
    def noting() -> None:
        kinds = {k for k in _subclasses_of(object) if k.__weakrefoffset__ and k.__dictoffset__}
        kinds -= _subclasses_of(torch.Tensor) | _subclasses_of(type) | {type(noting)}
        _frozen.update({id(found): weakref.ref(found) for found in _instances_of(kinds)})
        freeze()

    gc.freeze = noting


def _instances_of(kinds: set[type]) -> list[Any]:
    # The list of all objects must come and go within one call into C. If another thread ran while
    # that list held a tuple which the thread was still building, it would raise SystemError.
    objects, copies = tee(chain.from_iterable(map(gc.get_objects, [None])))
    return list(compress(objects, map(kinds.__contains__, map(type, copies))))
