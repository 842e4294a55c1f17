"""Records the optimizers that a job makes from now on.

An optimizer is looked at when the first backward pass after it begins, or else at its first step.
By then the job has wrapped it and its model, and has set up its ranks.
"""

import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from optbench.adapters.lookup import (
    UnknownOptimizerError,
    adapter_for,
    entry_classes,
    trainer_around,
)
from optbench.attach import interception
from optbench.attach.models import Models
from optbench.attach.slots import Slots, Tenant
from optbench.gradients import backward_calls
from optbench.guard import StillWrappingError, text_of, warn
from optbench.live_objects import look_past_freezing
from optbench.observer import Observer, Options
from optbench.trace_folder import TraceFolder
from optbench.trainee import Trainee

# Each optimizer costs a search for its model, and its first steps are all recorded.
MOST_OPTIMIZERS = 64


class Finder:
    """`model_if_any` limits it to the optimizers of one model: it gives that, once there is one."""

    def __init__(
        self, folder: Path, options: Options, model_if_any: Callable[[], Any] | None = None
    ) -> None:
        self.options, self.model_if_any = options, model_if_any
        self.slots = Slots(folder)
        self.clock = itertools.count(1)
        self.waiting: weakref.WeakKeyDictionary[Any, Tenant] = weakref.WeakKeyDictionary()
        # By optimizer: its observer, which it keeps alive through its step; why it cannot be
        # recorded; or None, if there is nothing more to do about it.
        self.known: weakref.WeakKeyDictionary[Any, weakref.ref[Observer] | str | None] = (
            weakref.WeakKeyDictionary()
        )
        self.observers: list[weakref.ref[Observer]] = []
        self.recorded_steps = self.collected_at = 0
        self.refusals: set[str] = set()
        self.is_listening = False
        interception.listen(self)
        look_past_freezing()

    def see_optimizer(self, optimizer: Any) -> None:
        try:
            if optimizer in self.known or optimizer in self.waiting:
                return
            # A recorded optimizer is in a reference cycle, so one that the job has dropped still
            # holds its moments. They must go before the next one's are made.
            if self.recorded_steps != self.collected_at and len(self.observers) < MOST_OPTIMIZERS:
                self.collected_at = self.recorded_steps
                gc.collect()
            self.waiting[optimizer] = Tenant(born=next(self.clock))
            for kind in (type(optimizer), *entry_classes()):
                interception.intercept_steps(kind)
            if not self.is_listening:
                self.is_listening = True
                backward_calls.listen(self)
        except Exception as error:
            self._refuse(text_of(error))

    def see_backward(self, _roots: Sequence[Any], _seeds: Sequence[Any]) -> None:
        if self.waiting:
            self._attach_all()

    def around_step(self, optimizer: Any) -> interception.Around | None:
        if optimizer in self.waiting or (self.waiting and type(optimizer) in entry_classes()):
            self._attach_all()
        known = self.known.get(optimizer)
        if isinstance(known, str):
            return functools.partial(self._unrecorded_step, optimizer, known)
        observer = known() if known else None
        # The job may hold the step from before the observer put its own in front of it.
        return observer.follower.around_step if observer else None

    def _unrecorded_step(self, optimizer: Any, why: str, step: Any, *args: Any, **kw: Any) -> Any:
        """An optimizer that only wraps a recorded one needs no verdict of its own."""
        before = self.recorded_steps
        result = step(*args, **kw)
        self.known[optimizer] = None
        if self.recorded_steps == before:
            self._refuse(why)
        return result

    def _refuse(self, why: str) -> None:
        """Leaves a folder whose log says why there is no verdict."""
        if why not in self.refusals:
            self.refusals.add(why)
            warn(f"optbench: {why}")
            TraceFolder(self.slots.take(Tenant(born=0)), self.options.watch).fail(why)

    def _attach_all(self) -> None:
        waiting = list(self.waiting.items())
        self.waiting.clear()
        models = functools.cache(Models)
        for optimizer, tenant in waiting:
            try:
                if optimizer not in self.known:
                    self._attach(optimizer, tenant, models)
            except StillWrappingError:
                del self.known[optimizer]
                self.waiting[optimizer] = tenant
            except UnknownOptimizerError as error:
                self.known[optimizer] = str(error)
            except Exception as error:
                self.known[optimizer] = text_of(error)

    def _attach(self, optimizer: Any, tenant: Tenant, models: Callable[[], Models]) -> None:
        self.known[optimizer] = None
        if len(self.observers) == MOST_OPTIMIZERS:
            self.known[optimizer] = f"a process has more than {MOST_OPTIMIZERS} optimizers"
            return
        outer = trainer_around(optimizer)
        if outer is None and self.model_if_any and not self._is_of_model(optimizer):
            return
        # A trainer may make new inner optimizers, as Megatron's CPU offload does at each load.
        # An engine may have two, as DeepSpeed's has in Muon and the Adam within it.
        stepped = () if outer is None else (id(outer), id(vars(outer).get("optimizer")))
        if any(id(observer.adapter.optimizer) in stepped for observer in self.live_observers()):
            return
        adapter = adapter_for(optimizer if outer is None else outer, unwraps=outer is not None)
        model = adapter.model()
        if model is None and self.model_if_any:
            model = self.model_if_any()
        if model is None:
            model = models().of([param for _, param in adapter.parameters()])
        trainee = Trainee(adapter, model, self.options.replicated)
        tenant.kind = type(adapter.optimizer).__name__
        observer = Observer(
            trainee,
            self.options,
            functools.partial(self._folder_for, tenant),
            functools.partial(self._see_step, tenant),
        )
        self.observers.append(weakref.ref(observer))
        self.known.update(dict.fromkeys(adapter.inner_optimizers()))
        if outer is None or type(outer) in entry_classes():
            self.known[optimizer if outer is None else outer] = self.observers[-1]

    def _is_of_model(self, optimizer: Any) -> bool:
        model = self.model_if_any() if self.model_if_any else None
        theirs: list[Tensor] = [p for group in optimizer.param_groups for p in group["params"]]
        return model is not None and not set(map(id, theirs)).isdisjoint(
            map(id, model.parameters())
        )

    def _folder_for(self, tenant: Tenant, names: list[str]) -> Path:
        tenant.names = frozenset(names)
        return self.slots.take(tenant)

    def _see_step(self, tenant: Tenant) -> None:
        self.recorded_steps += 1
        tenant.last_step = next(self.clock)

    def live_observers(self) -> list[Observer]:
        return [observer for reference in self.observers if (observer := reference())]

    def close(self) -> None:
        if self in interception.LISTENERS:
            interception.LISTENERS.remove(self)
        self.waiting.clear()
        for observer in self.live_observers():
            observer.close()
