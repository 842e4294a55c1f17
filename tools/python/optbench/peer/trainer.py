"""The loop around a subject's optimizer: masters, GradScaler, clipping and checkpoints."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optbench.adapters.adapter import Adapter
from optbench.adapters.combined import CombinedAdapter
from optbench.adapters.described import DESCRIPTIONS
from optbench.adapters.lookup import UnknownOptimizerError, adapter_for, is_installed
from optbench.adapters.unknown import UnknownAdapter
from optbench.peer.case import Case, TensorCase, UnsupportedError
from optbench.peer.chain import Chain
from optbench.peer.factories import (
    is_users_own,
    keeps_own_master,
    make_optimizer,
    takes_decoupled_gradients,
    takes_setting,
)
from optbench.peer.memory_formats import GRADIENT_FORMATS, laid_out, require_margins
from optbench.peer.meters import Stopwatch, bytes_held
from optbench.peer.settings import Audit, GroupSettings, agree
from optbench.specs import DTYPE_NAMES, DTYPES, RULES, Group, Rule
from optbench.whole_tensor import piece_length


@dataclass
class Weight:
    case: TensorCase
    param: Tensor
    # What the optimizer is given: the parameter, or a master that the trainer keeps.
    stepped: Tensor
    grad_dtype: Any


class GuessedAdapter(Adapter):
    """For an optimizer whose rule is known only from the names of its settings."""


def _adapter_of(optimizer: Any, rule: Rule) -> Adapter:
    """The user's own class is held to the case's rule, if it has that rule's settings. Its state
    must then be under PyTorch's names. A package's class may be any rule, whatever its settings."""
    adapter = adapter_for(optimizer)
    if not isinstance(adapter, UnknownAdapter):
        return adapter
    kinds = set(type(optimizer).__mro__) - set(torch.optim.Optimizer.__mro__)
    is_own = not any(is_installed(kind) or kind in DESCRIPTIONS for kind in kinds)
    if is_own and set(rule.required_numbers) <= getattr(optimizer, "defaults", {}).keys():
        return GuessedAdapter(optimizer, rule)
    raise UnsupportedError(
        f"{adapter.why}; if it is meant to be {rule.spec['title']}, say so with optbench.describe"
    )


def _in_pieces(holders: list[Tensor]) -> list[Tensor]:
    """Stand-ins whose gradients are views of the holders', each small enough for an accurate norm.

    PyTorch's norm of a large tensor on a CPU is inexact (see `error_of_torch_norm`). That would
    fail `grad_norm` for an error of this loop's, and not of the subject's.
    """
    pieces = []
    for holder in holders:
        grad = holder.grad
        count = -(-grad.numel() // piece_length(grad))
        if count <= 1:
            pieces.append(holder)
            continue
        for piece in grad.chunk(count, grad.shape.index(max(grad.shape))):
            pieces.append(piece.detach())
            pieces[-1].grad = piece
    return pieces


class Trainer:
    """It expects autograd to be off."""

    def __init__(self, case: Case, memory_format: str, audit: Audit) -> None:
        self.case = case
        self.memory_format = memory_format
        self.device = case.device
        self.steps = 0
        self.was_skipped = False
        # It keeps its fp32 gradients from step to step, and copies lists of tensors at a time.
        self.is_mixed = case.subject == "torch-mixed"
        self.grads: list[Tensor | None] = []  # as the model has them
        self.widened: dict[int, Tensor] = {}
        self.weights = [self._make_weight(tensor) for tensor in case.tensors]
        cases = (case, *case.companions)
        links = [make_optimizer(each, self._groups(each)) for each in cases]
        adapters = [_adapter_of(link, each.rule) for link, each in zip(links, cases, strict=True)]
        self.optimizer, self.adapter = links[0], adapters[0]
        if len(links) > 1:
            self.optimizer = Chain(links)
            self.adapter = CombinedAdapter(self.optimizer, adapters)
        members = {
            id(weight.stepped): (weight.case.name, weight.case.group)
            for weight in self.weights
            if weight.case.group is not None
        }
        self.settings = GroupSettings(self.adapter, members, case.groups, audit)
        self._deal_with_untaken_settings()
        self.settings.compare(
            "after construction", "the constructor does not keep the settings that it is given"
        )
        if is_users_own(case):
            self._compare_defaults(audit)

    def _compare_defaults(self, audit: Audit) -> None:
        """The case's groups bring their own lr and decay, which hides what the constructor makes
        of its arguments. So it is called once more, on a group that has only a tensor."""

        def bare_groups() -> list[Group]:
            return [{"params": [torch.nn.Parameter(torch.zeros(2, 2, device=self.device))]}]

        try:
            adapter = _adapter_of(make_optimizer(self.case, bare_groups()), self.case.rule)
            _, param = next(adapter.parameters())
        except Exception:
            return  # The factory reads the groups' own values, or needs other tensors.
        keys = ("lr", "weight_decay")
        given = {k: self.case.settings[k] for k in keys if takes_setting(self.case, k, bare_groups)}
        GroupSettings(adapter, {id(param): ("a bare tensor", 0)}, [given], audit).compare(
            "after construction", "the constructor does not keep its own lr and weight_decay"
        )

    def _groups(self, of: Case | None = None) -> list[Group]:
        """Those that follow the rule of the case, or of one of its companions."""
        return [
            {
                "params": [weight.stepped for weight in self.weights if weight.case.group == index],
                "lr": settings["lr"],
                "weight_decay": settings["weight_decay"],
            }
            for index, settings in enumerate(self.case.groups)
            if settings["optimizer"] == (of or self.case).rule.name
        ]

    def _make_weight(self, tensor: TensorCase) -> Weight:
        def make(dtype: Any) -> Tensor:
            values = laid_out(
                tensor.shape, dtype, self.device, self.memory_format, self.case.view_offset
            )
            return torch.nn.Parameter(values, requires_grad=tensor.group is not None)

        param = make(DTYPES[tensor.slots["param"]["dtype"]])
        master = tensor.dtype_of("master")
        if takes_decoupled_gradients(self.case) or tensor.group is None:
            return Weight(tensor, param, param, DTYPES[tensor.grad])
        if keeps_own_master(self.case, master):
            master = None
        if master not in (None, "fp32"):
            raise UnsupportedError(f"it has no {master} masters")
        stepped = make(torch.float32) if master else param
        if stepped.dtype not in (torch.float32, DTYPES[tensor.grad]):
            raise UnsupportedError(
                "with no master, it needs --main-grads-dtype to be --params-dtype"
            )
        return Weight(tensor, param, stepped, stepped.dtype)

    def _deal_with_untaken_settings(self) -> None:
        """Writes a number that the factory does not take, and skips the case for such a flag.

        A flag is not written, since the constructor may have had to act on it.
        """
        first = next(self.adapter.parameters())
        decays = any(group["weight_decay"] for group in self.case.groups)
        # The lr and the decay are given in the groups themselves, so every factory takes them.
        rule = self.case.rule
        for key in ("optimizer", *rule.options, *rule.required_numbers):
            own, asked = self.adapter.settings(*first).get(key), self.case.settings.get(key)
            is_idle = key == "decoupled_weight_decay" and not decays
            if is_idle or agree(own, asked) or takes_setting(self.case, key, self._groups):
                continue
            if key in rule.numbers:
                self.settings.supply(key)
            if not agree(self.adapter.settings(*first).get(key), asked):
                raise UnsupportedError(f"it has {key}={own}, and the case asks for {asked}")

    def set_weights(self, values: list[Tensor]) -> None:
        for weight, source in zip(self.weights, values, strict=True):
            weight.param.copy_(source)
            weight.stepped.copy_(source)

    def state(self, weight: Weight) -> dict[str, Tensor]:
        slots = self.adapter.state(weight.stepped)
        if weight.stepped is weight.param:
            return slots
        return slots | {"master": slots["param"], "param": weight.param.detach()}

    def declarations(self) -> list[dict[str, Any] | None]:
        """Each trained tensor's formats. Call it after a step, when the state exists."""
        groups = {id(param): group for group, param in self.adapter.parameters()}
        return [
            None if w.case.group is None else self._declaration(w, groups.get(id(w.stepped), {}))
            for w in self.weights
        ]

    def _declaration(self, weight: Weight, group: Group) -> dict[str, Any]:
        state = self.state(weight)
        if not group:
            raise RuntimeError(f"{weight.case.name} is in none of the optimizer's groups")
        if missing := weight.case.slots.keys() - state.keys():
            raise UnknownOptimizerError(
                f"after a step, its state has no {', '.join(sorted(missing))}; in the factory's "
                "file, say where that is with optbench.describe"
            )
        strange = {moment for rule in RULES.values() for moment in rule.moments}
        strange -= set(self.case.rule.moments)
        if (
            isinstance(self.adapter, GuessedAdapter)
            and strange & self.adapter.own_state(weight.stepped).keys()
        ):
            raise UnsupportedError(f"it keeps state that {self.case.rule.spec['title']} has not")
        declared = self.adapter.storage(weight.stepped)
        entry = {
            "math": self.adapter.math(group, weight.stepped),
            "strides": weight.stepped.stride(),
            "storage": {
                slot: {"dtype": DTYPE_NAMES[state[slot].dtype]} | declared.get(slot, {})
                for slot in weight.case.slots
            },
        }
        if self.case.max_norm > 0 or self.case.scales_loss:
            entry["scaling"] = DTYPE_NAMES[weight.grad_dtype]
        return entry

    def _gradient(self, weight: Weight, dtype: Any) -> Tensor:
        memory_format = GRADIENT_FORMATS.get(self.memory_format, self.memory_format)
        return laid_out(weight.case.shape, dtype, self.device, memory_format, self.case.view_offset)

    def _widen(self, index: int, grad: Tensor) -> Tensor:
        weight = self.weights[index]
        if self.is_mixed:
            if index not in self.widened:
                self.widened[index] = self._gradient(weight, weight.grad_dtype)
            return self.widened[index]
        if grad.storage_offset():
            return self._gradient(weight, weight.grad_dtype).copy_(grad)
        return grad.to(weight.grad_dtype)

    def _hand_over(self) -> list[Tensor]:
        """Gives each weight its gradient; and the tensors whose `.grad` those are."""
        holders, sources, targets = [], [], []
        for index, (weight, given) in enumerate(zip(self.weights, self.grads, strict=True)):
            holder, grad = weight.stepped, given
            holder.grad = None
            if given is not None and given.dtype != weight.grad_dtype:
                grad = self._widen(index, given)
                sources.append(given)
                targets.append(grad)
            if takes_decoupled_gradients(self.case):
                weight.stepped.decoupled_grad = grad
                holder = holder if grad is None else grad.detach()
            if grad is not None:
                holder.grad = grad
                holders.append(holder)
        if self.is_mixed and targets:
            torch._foreach_copy_(targets, sources)
        return holders

    def _copy_back(self) -> bool:
        """Gives whether there was anything to copy."""
        copied = [weight for weight in self.weights if weight.stepped is not weight.param]
        if self.is_mixed and copied:
            torch._foreach_copy_([w.param for w in copied], [w.stepped for w in copied])
        else:
            for weight in copied:
                weight.param.copy_(weight.stepped)
        return bool(copied)

    def _update(
        self,
        holders: list[Tensor],
        clipped: list[Tensor],
        scaler: Any,
        overflows: bool,
        lap: Callable[[str], None],
    ) -> Tensor | None:
        """Gives the norm, if it clips. `clipped` holds the same gradients, whole or in pieces."""
        # GradScaler looks only at `.grad`, so decoupled gradients need a stand-in.
        is_decoupled = takes_decoupled_gradients(self.case) and bool(holders)
        if scaler.is_enabled() and (self.case.max_norm > 0 or is_decoupled):
            scaler.unscale_(torch.optim.SGD(holders, lr=0) if is_decoupled else self.optimizer)
        norm = None
        if self.case.max_norm > 0:
            norm = torch.nn.utils.clip_grad_norm_(clipped, self.case.max_norm)
            lap("norm")
        if scaler.is_enabled() and not is_decoupled:
            scaler.step(self.optimizer)
        elif not overflows:
            self.optimizer.step()
        scaler.update()
        lap("update")
        if self._copy_back():
            lap("cast")
        return norm

    def _scaler(self, scale: float, enabled: bool) -> Any:
        scaler = torch.amp.GradScaler(self.device, init_scale=scale, enabled=enabled)
        scaler.scale(torch.zeros((), device=self.device))
        return scaler

    def step(
        self, groups: list[dict[str, Any]], grads: list[Tensor | None], loss_scale: float
    ) -> dict[str, Any]:
        self.steps += 1
        # A copy that was resumed must draw the same rounding noise.
        torch.manual_seed((self.case.seed + self.steps) % 2**63)
        self.settings.follow(groups, self.steps)
        self.grads = [
            None if grad is None else self._gradient(weight, DTYPES[weight.case.grad]).copy_(grad)
            for weight, grad in zip(self.weights, grads, strict=True)
        ]
        holders = self._hand_over()
        overflows = not all(bool(holder.grad.isfinite().all()) for holder in holders)
        # GradScaler takes no fp16 gradients. With no scale, the loop skips an overflow by itself.
        is_fp16 = any(holder.grad.dtype == torch.float16 for holder in holders)
        if is_fp16 and self.case.scales_loss:
            raise UnsupportedError("GradScaler takes no fp16 gradients without fp32 masters")
        uses_scaler = self.case.scales_loss or (overflows and not is_fp16)
        scaler = self._scaler(loss_scale, bool(holders) and uses_scaler)
        norm = self._update(holders, _in_pieces(holders), scaler, overflows, lambda phase: None)
        for weight in self.weights:
            require_margins(weight.case.name, weight.stepped)
        self.settings.compare(
            f"after step {self.steps}",
            "step() changes the optimizer's own settings, and the next step starts from those",
        )
        self.was_skipped = (
            scaler.get_scale() < 0.75 * loss_scale if scaler.is_enabled() else overflows
        )
        answer: dict[str, Any] = {"skipped": self.was_skipped}
        if norm is not None:
            answer["grad_norm"] = repr(float(norm))
        return answer

    def repeat_step(self) -> dict[str, Any]:
        """Times the same work. Its scale is 1, since unscaling in place would wear them down."""
        scaler = self._scaler(1, self.case.scales_loss)
        widens = any(
            grad is not None and grad.dtype != weight.grad_dtype
            for weight, grad in zip(self.weights, self.grads, strict=True)
        )
        hands_over = widens or takes_decoupled_gradients(self.case)
        holders = [] if hands_over else self._hand_over()
        stopwatch = Stopwatch(self.device, self.case.head_start_seconds)
        if hands_over:
            holders = self._hand_over()
            stopwatch.lap("cast")
        self._update(holders, holders, scaler, False, stopwatch.lap)
        return stopwatch.result() | {"skipped": self.was_skipped or scaler.get_scale() < 1}

    def resting_bytes(self) -> int:
        states = getattr(self.optimizer, "state", {}).values()
        values = [value for state in states for value in state.values()]
        held = [
            *(tensor for weight in self.weights for tensor in (weight.param, weight.stepped)),
            *self.grads,
            *self.widened.values(),
            *values,
            # flashoptim keeps a moment's tensors in an object of its own.
            *(
                inner
                for value in values
                if not isinstance(value, Tensor)
                for inner in getattr(value, "__dict__", {}).values()
            ),
        ]
        return bytes_held(tensor for tensor in held if isinstance(tensor, Tensor))

    def resumed(self, memory_format: str) -> "Trainer":
        """A fresh one that has loaded this one's checkpoint."""
        copy = Trainer(self.case, memory_format, self.settings.audit)
        copy.steps = self.steps
        for mine, theirs in zip(self.weights, copy.weights, strict=True):
            theirs.param.copy_(mine.param)
            theirs.stepped.copy_(mine.stepped)
        file = io.BytesIO()
        torch.save(self.optimizer.state_dict(), file)
        file.seek(0)
        copy.optimizer.load_state_dict(torch.load(file, weights_only=False))
        copy.settings.scheduled = self.settings.scheduled
        copy.settings.compare(
            f"after loading the checkpoint of step {self.steps}",
            "state_dict() and load_state_dict() do not bring the settings back as they were",
        )
        return copy
