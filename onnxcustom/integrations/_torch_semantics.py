"""What PyTorch's exporter drops because inference does not need it, but training does."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.tracing import RESTATED
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.custom_gradient import stop_gradient
from onnxcustom.graph.schemas import OWN

_STOP = "StopGradient"
RESTATED[OWN, _STOP] = lambda operands, _: [stop_gradient(operands[0])]
_DATA: Any = torch.Tensor.data
_DETACHING = {
    torch.detach, torch.tensor, torch.Tensor.detach, torch.Tensor.item, torch.Tensor.new_tensor,
    torch.Tensor.tolist,
}  # fmt: skip
_REFUSED = {
    torch.Tensor.register_hook: "a tensor's register_hook",
    torch.Tensor.detach_: "detach_() in place",
    torch.Tensor.requires_grad_: "requires_grad_() inside forward",
    _DATA.__set__: "assigning to a tensor's .data",
    functional.embedding_bag: "the gradient of EmbeddingBag",
}


def activate_dropout(node: Node) -> Sequence[Value] | None:
    """The exporter writes the dropout of attention without the flag that switches it on."""
    if node.kind == "Dropout" and node.optional(2) is None:
        return op.Dropout.many(2, node.input, node.optional(1), True)
    return None


class AsInTraining(TorchFunctionMode):
    """While a module is traced: marks where autograd stops, and updates running statistics."""

    def __init__(self) -> None:
        super().__init__()
        self._aliases: list[tuple[torch.Tensor, int]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _REFUSED:
            raise _refused(_REFUSED[func])
        func = torch.Tensor.detach if func == _DATA.__get__ else func
        if func in _DETACHING or not torch.is_grad_enabled():
            args, kwargs = tree_map_only(torch.Tensor, self._detached, (args, kwargs))
        if func in _RESTATED:
            bound = inspect.signature(func).bind(*args, **(kwargs or {}))
            bound.apply_defaults()
            return _RESTATED[func](*bound.arguments.values())
        return func(*args, **(kwargs or {}))

    def _detached(self, x: torch.Tensor) -> torch.Tensor:
        if x.requires_grad:
            x = _stop(x)
            self._aliases.append((x, x._version))
        return x

    def check_writes(self) -> None:
        """A marked tensor is a copy here, so a write to it would not reach the original."""
        if any(x._version != version for x, version in self._aliases):
            raise _refused("a write behind autograd's back, by detach(), .data or no_grad,")


def _stop(x: torch.Tensor) -> torch.Tensor:
    name = f"{OWN}::{_STOP}"
    return torch.onnx.ops.symbolic(name, [x.detach()], dtype=x.dtype, shape=x.shape, version=1)


def _refused(what: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{what} has no equal in ONNX. Wrap only the submodules that do not use it."
    )


def check_autograd(outputs: Iterable[torch.Tensor]) -> None:
    """Raise if a backward pass written in Python lies behind the outputs."""
    pending: list[Any] = [y.grad_fn for y in outputs]
    seen = {None}
    while pending:
        if (step := pending.pop()) not in seen:
            seen.add(step)
            if isinstance(step, torch.autograd.function.BackwardCFunction):
                raise _refused(f"the custom autograd function {type(step).__name__}")
            pending += [following for following, _ in step.next_functions]


def _moments(x: torch.Tensor, axes: list[int]) -> tuple[torch.Tensor, ...]:
    """The mean, the deviation from it, and the variance without and with Bessel's correction."""
    count = math.prod(x.shape[axis] for axis in axes)
    if count == 1:
        raise ValueError(f"training needs more than 1 value per channel, not {list(x.shape)}.")
    centre = x.mean(axes, keepdim=True)
    deviation = x - centre
    variance = (deviation * deviation).mean(axes, keepdim=True)
    return centre, deviation, variance, variance * count / (count - 1)


def _track(running: Sequence[Any], batch: Sequence[torch.Tensor], momentum: float) -> None:
    for old, new in zip(running, batch):
        if old is not None:
            old.copy_(old * (1 - momentum) + _stop(new).mean(0).reshape(-1) * momentum)


def _batch_norm(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *running, weight, bias, training, momentum, epsilon = arguments
    if not training:
        return functional.batch_norm(x, *arguments)
    centre, deviation, variance, unbiased = _moments(x, [0, *range(2, x.ndim)])
    _track(running, (centre, unbiased), momentum)
    gain = torch.rsqrt(variance + epsilon)
    y = deviation * (gain if weight is None else gain * weight.reshape(gain.shape))
    return y if bias is None else y + bias.reshape(gain.shape)


def _instance_norm(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *running, weight, bias, training, momentum, epsilon = arguments
    if not training or running[0] is None:
        return functional.instance_norm(x, *arguments)
    centre, _, _, unbiased = _moments(x, list(range(2, x.ndim)))
    _track(running, (centre, unbiased), momentum)
    return functional.instance_norm(x, weight=weight, bias=bias, eps=epsilon)


def _embedding(ids: torch.Tensor, table: torch.Tensor, *arguments: Any) -> torch.Tensor:
    padding, max_norm, _, by_frequency, sparse = arguments
    if max_norm is not None or by_frequency or sparse:
        raise _refused("an Embedding with max_norm, scale_grad_by_freq or sparse")
    rows = functional.embedding(ids, table)
    if padding is None:
        return rows
    return torch.where((ids == padding % len(table)).unsqueeze(-1), _stop(rows), rows)


_RESTATED: dict[Any, Callable[..., torch.Tensor]] = {
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _instance_norm,
    functional.embedding: _embedding,
}
