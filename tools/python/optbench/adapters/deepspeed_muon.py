"""DeepSpeed's Muon under a wrapper with flat partitions. The wrapper itself runs the iteration, and
puts its result in the gradient's place. So the inputs are copied just before it does."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from optbench import guard
from optbench.adapters.adapter import Declaration, Outcome
from optbench.adapters.deepspeed import WrapperAdapter
from optbench.adapters.deepspeed_partitions import Piece
from optbench.adapters.muons import KellerMuon
from optbench.patches import Patches
from optbench.specs import DTYPE_NAMES, Group

# Each gives the id of a model's parameter with its whole gradient, from a method's arguments.
WholeGradients = Callable[..., Iterator[tuple[int, Tensor]]]


def _span(piece: Piece) -> slice:
    return slice(*piece.place.span or (None,))


class PartitionedMuonAdapter(WrapperAdapter):
    inner: KellerMuon

    def __init__(self, engine: Any, inner: KellerMuon) -> None:
        super().__init__(engine, inner)
        groups = inner.groups()
        # Stage 3 lists a master in its group only while it steps it.
        inner.groups_by_param |= {id(p.master): groups[p.group] for p in self.pieces.values()}
        self.matrix_pieces = {
            key: piece for key, piece in self.pieces.items() if groups[piece.group]["use_muon"]
        }
        self.inputs: dict[int, tuple[Tensor, Tensor | None]] = {}  # gradient and old momentum
        self.failure: str | None = None
        # Only stages 1 and 2 without offloading keep the momentum of whole matrices.
        is_offloaded = engine.zero_offload_optimizer() is not None
        self.keeps_whole = self.kind == "DeepSpeedZeroOptimizer" and not is_offloaded
        if self.keeps_whole:
            self._copy_before("get_flat_partition", self._in_partition)
        elif is_offloaded:
            self._copy_before("_apply_muon_updates_cpu_offload", None)
        elif self.kind == "BF16_Optimizer":
            self._copy_before("_prepare_muon_updates", None)
        else:
            self._copy_before("_muon_update_sub_group", self._in_sub_group)
        # All but BF16_Optimizer take the norm of Muon's update, and clip that.
        self.clips_update = self.kind != "BF16_Optimizer"
        self.limit = engine.gradient_clipping()

    def _in_partition(
        self, tensors: list[Tensor], *args: Any, **kwargs: Any
    ) -> Iterator[tuple[int, Tensor]]:
        group = kwargs["param_group_idx"] if "param_group_idx" in kwargs else args[4]
        return zip(map(id, tensors), self.optimizer.all_grad_tensors[group] or (), strict=False)

    def _in_sub_group(
        self, _number: int, items: list[Any], *_: Any
    ) -> Iterator[tuple[int, Tensor]]:
        return ((id(param), grad) for param, _offset, grad in items)

    def _copy_before(self, method: str, whole_gradients: WholeGradients | None) -> None:
        """With None, the gradients are in the masters' `grad` by then."""

        def copy(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            whole = dict(whole_gradients(*args, **kwargs)) if whole_gradients else {}
            for key, piece in self.matrix_pieces.items():
                if whole_gradients is None:
                    grad = piece.cut(piece.master.grad)
                elif id(piece.param) in whole:
                    grad = whole[id(piece.param)].reshape(-1)[_span(piece)]
                else:
                    continue
                # A second call within a step must show as a wrong momentum, so the first counts.
                old = self.inputs[key][1] if key in self.inputs else self._momentum(piece)
                self.inputs[key] = grad.clone(), None if old is None else old.clone()

        guarded_copy = guard.guarded(lambda text: setattr(self, "failure", text), copy)

        def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self.is_observed():
                guarded_copy(args, kwargs)
            return original(*args, **kwargs)

        if hasattr(self.optimizer, method):
            Patches().wrap(self.optimizer, method, around)

    def _momentum(self, piece: Piece) -> Tensor | None:
        flat = self.inner.own_state(piece.master).get("momentum_buffer")
        if flat is None or not self.keeps_whole:
            return None if flat is None else piece.cut(flat)
        start = 0
        for param in self.optimizer.params_in_partition[piece.group]:
            if param is piece.param:
                break
            start += param.numel()
        return flat[start:][_span(piece)]

    def settings(self, group: Group, param: Tensor) -> Group:
        if id(param) not in self.matrix_pieces:
            return super().settings(group, param)
        return self.rule.settings(group | self.inner.fixed)

    def matrices(self, param: Tensor) -> Declaration | None:
        piece = self.pieces[id(param)]
        return self.inner.matrices_of(piece.param, piece.place.shape)

    def gradient(self, param: Tensor) -> Tensor | None:
        if id(param) not in self.matrix_pieces:
            return super().gradient(param)
        is_stepping = id(self._updated(param)) in self.stepping
        if is_stepping and self.is_observed() and id(param) not in self.inputs:
            raise guard.NotRecordableError(
                self.failure or "the recorder did not see DeepSpeed orthogonalise its partitions"
            )
        return self.inputs[id(param)][0] if id(param) in self.inputs else None

    def state(self, param: Tensor) -> dict[str, Tensor]:
        slots = super().state(param)
        if id(param) not in self.matrix_pieces:
            return slots
        slots.pop("momentum_buffer", None)
        is_before = id(param) in self.inputs
        momentum = (
            self.inputs[id(param)][1] if is_before else self._momentum(self.pieces[id(param)])
        )
        return slots if momentum is None else slots | {"momentum_buffer": momentum}

    def math(self, group: Group, param: Tensor) -> str:
        if id(param) not in self.inputs:
            return super().math(group, param)
        return DTYPE_NAMES[self.inputs[id(param)][0].dtype]

    def count(self, group: Group, param: Tensor) -> int:
        if id(param) not in self.matrix_pieces:
            return super().count(group, param)
        return int("momentum_buffer" in self.state(param))

    def outcome(self, result: Any) -> Outcome:
        outcome, self.inputs = super().outcome(result), {}
        if self.clips_update and outcome.grad_norm is not None:
            if self.is_observed() and 0 < self.limit < float(outcome.grad_norm):
                outcome.warning = (
                    "DeepSpeed clips by a norm that has Muon's update in its gradient's place, "
                    "which shrinks that update; to keep it whole, set gradient_clipping to 0"
                )
            outcome.grad_norm = None
        return outcome
