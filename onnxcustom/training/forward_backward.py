"""The forward and the backward pass as separate calls, for training loops written by hand."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import onnx
from sklearn.utils import check_random_state

from onnxcustom.autodiff.gradient import Names, choose_names, derive
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.loading import ModelLike
from onnxcustom.compiler.halves import BoundProgram, Buffers, Halves
from onnxcustom.compiler.ort_training import Agent
from onnxcustom.compiler.pipeline import Stage, Target, run_passes
from onnxcustom.exceptions import ProviderError
from onnxcustom.frontend.tracing import trace
from onnxcustom.graph import Next
from onnxcustom.graph.types import Dim, Type
from onnxcustom.messages import hint
from onnxcustom.passes.modes import (
    DROPOUT_KEY,
    running_statistics,
    switch_to_inference,
)
from onnxcustom.runtime import Device, DeviceLike, OrtValue, Tensor, resolve_device
from onnxcustom.runtime.buffers import download, dtype_of, placed, shape_of
from onnxcustom.training.base import check_format, check_number

FORMAT = 1


@dataclass(frozen=True)
class _Pending:
    outputs: Mapping[str, OrtValue]
    tape: Any


class ForwardBackward:
    """Run a model, and later carry gradients back through that run.

    Arrays are copied. OrtValues are used where they are, so an input or a weight must not be
    overwritten while a forward pass that read it is pending. Not for several threads at once.

    Parameters
    ----------
    model : ModelProto, bytes, path or fitted learner
        It is not changed.
    wrt : list of str, optional
        The inputs and stored tensors to differentiate by. By default, the weights.
    outputs : list of str, optional
        The outputs that gradients arrive at. By default, the float ones.
    device : str, OrtDevice or list of providers, default="cpu"
        Where it runs. A pickle holds no device: it loads on the CPU, and `to` moves it.
    engine : {"onnx", "ort-training"}, default="onnx"
        Who builds and runs the gradient: this library, or the onnxruntime-training package.
    n_threads : int, optional
        By default one for a small model, and otherwise all.
    random_state : int, optional
        Seeds the masks of the Dropout nodes that are in training mode.

    Examples
    --------
    >>> import onnx.parser
    >>> from onnxcustom import ForwardBackward
    >>> passes = ForwardBackward(onnx.parser.parse_model('''
    ...     <ir_version: 10, opset_import: ["": 21]>
    ...     line (float[N, 2] x) => (float[N, 1] y) <float[2, 1] w = {1, 2}> { y = MatMul(x, w) }
    ... '''))
    >>> passes.forward({"x": [[3, 4]]})["y"].numpy().tolist()
    [[11.0]]
    >>> passes.backward({"y": [[1]]})["w"].numpy().tolist()
    [[3.0], [4.0]]
    """

    def __init__(
        self,
        model: ModelLike,
        wrt: Names = None,
        *,
        outputs: Names = None,
        device: DeviceLike = "cpu",
        engine: str = "onnx",
        n_threads: int | None = None,
        random_state: int | None = None,
    ) -> None:
        if engine not in ("onnx", "ort-training"):
            raise ProviderError(f"the engine {engine!r} is not 'onnx' or 'ort-training'.")
        if n_threads is not None:
            check_number("n_threads", n_threads, "[1, inf)", Integral)
        self._engine, self._n_threads = engine, n_threads
        self._key = int(check_random_state(random_state).randint(2**31 - 1))
        self._open(Bundle.load(model), wrt, outputs)
        self.to(device)
        self._halves  # noqa: B018  (a model that cannot be differentiated is refused here)

    def _open(self, bundle: Bundle, wrt: Names, outputs: Names) -> None:
        """Trace the model, with the tensors that change as further inputs."""
        graph = trace(bundle)
        self._bundle, self._inputs = bundle, graph.inputs
        self._wrt, self._seeded = choose_names(bundle, graph, wrt, outputs)
        running = set(running_statistics(graph.outputs.values()))
        stored = {k: v for k, v in graph.stored.items() if k in self._wrt or v in running}
        self._function = graph.opened(stored)
        self._device = Device()
        self._state = {name: placed(bundle.arrays[name], self._device) for name in stored}
        self._pending: list[_Pending] = []

    @cached_property
    def _halves(self) -> Halves | Agent:
        target = Target(self._device, self._n_threads, "as exported")
        function = run_passes(Stage.FORWARD, self._function, target)
        self._is_random = DROPOUT_KEY in function.inputs
        if self._engine == "ort-training":
            return Agent(function, self._wrt, target)
        return Halves(derive(function, self._wrt, self._seeded), target)

    @cached_property
    def _inference(self) -> BoundProgram:
        target = Target(self._device, self._n_threads)
        return BoundProgram(run_passes(Stage.FORWARD, self._function, target), target)

    def forward(
        self, inputs: Mapping[str, Tensor], *, out: Buffers | None = None
    ) -> dict[str, OrtValue]:
        """Run the model. The pass stays pending until its `backward`.

        Parameters
        ----------
        inputs : dict of arrays or OrtValues
            Each of the model's inputs, by name.
        out : dict of OrtValues, optional
            Buffers to write outputs into. With them, bindings are reused between calls.

        Returns
        -------
        dict of OrtValues
            The model's outputs, by name.
        """
        halves, feeds = self._halves, self._feeds(inputs)
        _check_names("out", out or {}, self._function.outputs)
        if self._is_random:
            feeds[DROPOUT_KEY] = placed(np.array(self._key), self._device)
        results, tape = halves.forward(feeds, out or {})
        self._key += 1
        self._state |= {k: results.pop(Next(k)) for k in self._state if Next(k) in results}
        self._pending.append(_Pending(dict(results), tape))
        return results

    def backward(
        self,
        gradients: Mapping[str, Tensor],
        *,
        of: Buffers | None = None,
        out: Buffers | None = None,
    ) -> dict[str, OrtValue]:
        """Carry gradients back through a pending pass, which ends it.

        Parameters
        ----------
        gradients : dict of arrays or OrtValues
            The gradients of the outputs, by name. One that is left out counts as zero.
        of : dict of OrtValues, optional
            What `forward` returned, which chooses the pass. By default it is the latest.
        out : dict of OrtValues, optional
            Buffers to write gradients into.

        Returns
        -------
        dict of OrtValues
            The gradient of each of ``wrt``, by name.

        Raises
        ------
        RuntimeError
            If no such pass is pending.
        """
        position = self._position(of)
        pending = self._pending[position]
        _check_names("gradients", gradients, self._seeded)
        _check_names("out", out or {}, self._wrt)
        if not gradients:
            raise ValueError(f"backward needs the gradient of at least one of {self._seeded}.")
        seeds = {}
        for name in self._seeded:
            known = Type(dtype_of(y := pending.outputs[name]), shape_of(y))
            g = gradients[name] if name in gradients else np.zeros(shape_of(y), known.dtype)
            seeds[name] = self._buffer(f"the gradient of {name!r}", g, known, {})
        found = self._halves.backward(pending.tape, seeds, out or {})
        del self._pending[position]
        return found

    def predict(self, inputs: Mapping[str, Tensor]) -> dict[str, OrtValue]:
        """The outputs in inference mode. Nothing is kept, and no statistic is updated."""
        return self._inference(self._feeds(inputs), {})

    def discard(self) -> None:
        """Forget the pending passes, and free what they kept."""
        self._pending.clear()

    @property
    def n_pending(self) -> int:
        """How many forward passes wait for their backward pass."""
        return len(self._pending)

    @property
    def n_binds(self) -> int:
        """How often `forward` and `backward` have had to bind a buffer."""
        return self._halves.n_binds

    @property
    def device(self) -> str:
        """Where the weights and the results are."""
        return str(self._device)

    @property
    def weights(self) -> Buffers:
        """The stored tensors among `wrt`: the buffers in use, not copies."""
        return MappingProxyType({k: v for k, v in self._state.items() if k in self._wrt})

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Replace some weights. Pending passes keep those that they ran with."""
        _check_names("weights", weights, self._state)
        self._state |= {
            name: self._buffer(f"the weight {name!r}", tensor, self._function.inputs[name].type, {})
            for name, tensor in weights.items()
        }

    def to_onnx(self) -> onnx.ModelProto:
        """The model for inference, with the present weights and running statistics."""
        model = self._bundle.to_onnx(self._arrays())
        switch_to_inference(model)
        return model

    def to(self, device: DeviceLike) -> Self:
        """Move to another device, which discards the pending passes."""
        target = resolve_device(device)
        self._state = {name: placed(array, target) for name, array in self._arrays().items()}
        self._device = target
        self.discard()
        for compiled in ("_halves", "_inference"):
            vars(self).pop(compiled, None)
        return self

    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: download(buffer) for name, buffer in self._state.items()}

    def _feeds(self, inputs: Mapping[str, Tensor]) -> dict[str, OrtValue]:
        _check_names("inputs", inputs, self._inputs)
        if missing := [name for name in self._inputs if name not in inputs]:
            raise ValueError(f"inputs: the model also needs {missing}.")
        sizes: dict[Dim, int] = {}
        return self._state | {
            name: self._buffer(f"the input {name!r}", inputs[name], value.type, sizes)
            for name, value in self._inputs.items()
        }

    def _buffer(self, what: str, data: Any, known: Type, sizes: dict[Dim, int]) -> OrtValue:
        """Data on the device, checked against a type. `sizes` collects those of the symbols."""
        if known.dtype is None or known.dtype.kind == "O":
            raise ValueError(f"{what} is not a tensor of numbers, so no OrtValue can hold it.")
        if not isinstance(data, OrtValue):
            data = _converted(what, np.asarray(data), known.dtype)
        shape = shape_of(data)
        wanted = shape if known.shape is None else known.shape
        fits = len(shape) == len(wanted) and all(
            n == (dim if isinstance(dim, int) else sizes.setdefault(dim, n))
            for n, dim in zip(shape, wanted)
        )
        if not fits or dtype_of(data) != known.dtype:
            where = "".join(f", {dim} = {sizes[dim]}" for dim in wanted if dim in sizes)
            raise ValueError(f"{what} must be {known}{where}, not {Type(dtype_of(data), shape)}.")
        return placed(data, self._device)

    def _position(self, outputs: Buffers | None) -> int:
        for position, pending in reversed(list(enumerate(self._pending))):
            if outputs is None or any(outputs.get(k) is v for k, v in pending.outputs.items()):
                return position
        which = "no forward pass is" if outputs is None else "the forward pass given as `of` is not"
        raise RuntimeError(f"{which} pending. Each call of backward needs its own call of forward.")

    def __getstate__(self) -> dict[str, Any]:
        bundle = self._bundle
        return {
            "format": FORMAT,
            "source": (bundle.skeleton, {**bundle.arrays, **self._arrays()}, dict(bundle.mirrored)),
            "names": (self._wrt, self._seeded),
            "settings": (self._engine, self._n_threads, self._key),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(type(self).__name__, state["format"], FORMAT)
        self._engine, self._n_threads, self._key = state["settings"]
        self._open(Bundle(*state["source"]), *state["names"])


def _converted(what: str, array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """The array in a type of its own kind or a wider one. For any other, it is left as it is."""
    if array.dtype == dtype or not np.can_cast(array.dtype, dtype, "same_kind"):
        return array
    with np.errstate(over="ignore"):
        converted = array.astype(dtype)
    lost = np.isinf(converted) != np.isinf(array) if dtype.kind == "f" else converted != array
    if lost.any():
        raise ValueError(f"{what} has values that are too large for {dtype}.")
    return converted


def _check_names(what: str, given: Any, known: Collection[str]) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict by name, with keys among {list(known)}.")
    for name in given:
        if name not in known:
            raise ValueError(f"{what}: there is no {name!r}. {hint(name, known)}")
