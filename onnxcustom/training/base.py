"""What all components share: plain settings, and one ONNX graph that can also run alone."""

from __future__ import annotations

import math
import os
from collections import OrderedDict
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import onnx

from onnxcustom.compiler.program import compiled, exported
from onnxcustom.configurable import Configurable, snapshot_of
from onnxcustom.graph import Function, Value, placeholder
from onnxcustom.runtime import Binding, DeviceLike, OrtValue, Session, Tensor, resolve_device
from onnxcustom.runtime.buffers import dtype_of, shape_of

FORMAT = 1
"""The version of a component's pickle."""
_MAX_BINDINGS = 1024
Build = Callable[..., Mapping[str, Value]]


class BaseLearningOnnx(Configurable):
    """A part of training: settings, as in scikit-learn, and a formula that builds an ONNX graph.

    An estimator inlines the graph into its step. Called directly, a component compiles the graph
    into a session of its own. It then takes arrays or OrtValues and gives OrtValues: new ones,
    or those passed as ``out``. A buffer that is bound already is not bound again.
    One component must not be called from two threads at once.

    Examples
    --------
    >>> from onnxcustom.training import L2
    >>> graph = L2(alpha=0.5).to_onnx().graph
    >>> [i.name for i in graph.input], [o.name for o in graph.output]
    (['weight'], ['penalty', 'gradient'])
    """

    limits: ClassVar[Mapping[str, str]] = {}
    """The interval that each numeric setting must lie in, such as ``"[0, 1)"``."""

    def graph(self, **inputs: Value) -> Mapping[str, Value]:
        """The outputs of the stand-alone graph, by name."""
        raise NotImplementedError

    def example_inputs(self, dtype: Any) -> dict[str, Value]:
        """Typical inputs for `graph`."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise ``ValueError`` if a setting is out of range."""
        for name, interval in self.limits.items():
            check_number(f"{type(self).__name__}'s {name}", getattr(self, name), interval)

    def to_onnx(self, dtype: Any = np.float32) -> onnx.ModelProto:
        """The component's graph as a model, for tensors of this type and of any size."""
        return self._model(self.graph, self.example_inputs(dtype))

    def save(self, path: str | os.PathLike[str], dtype: Any = np.float32) -> None:
        """Write `to_onnx` to a file."""
        Path(path).write_bytes(self.to_onnx(dtype).SerializeToString())

    def to(self, device: DeviceLike) -> Self:
        """Choose where direct calls run; by default on the CPU. It is not pickled."""
        self._cache.device = resolve_device(device)
        self._cache.sessions.clear()
        self.clear_bindings()
        return self

    def clear_bindings(self) -> None:
        """Let go of the buffers that earlier calls bound. The sessions are kept."""
        self._cache.bindings.clear()

    @property
    def n_binds(self) -> int:
        """How often a buffer has had to be bound since the bindings were last cleared."""
        return sum(binding.n_binds for binding in self._cache.bindings.values())

    @property
    def _cache(self) -> _Cache:
        if "_compiled" not in vars(self):
            self._compiled = _Cache()
        return self._compiled

    def _function(self, build: Build, inputs: Mapping[str, Value]) -> Function:
        self.check()
        return Function(dict(inputs), dict(build(**inputs)))

    def _model(self, build: Build, inputs: Mapping[str, Value]) -> onnx.ModelProto:
        return exported(self._function(build, inputs))

    def _run(
        self, build: Build, inputs: Mapping[str, Tensor], out: Mapping[str, OrtValue] | None = None
    ) -> dict[str, OrtValue]:
        """Run one of the component's graphs. Only the first axis of an input is symbolic."""
        cache, out = self._cache, out or {}
        if cache.settings != (settings := snapshot_of(self)):
            cache.restart(settings)
        shapes = {name: shape_of(tensor) for name, tensor in inputs.items()}
        types: Any = tuple(
            (name, dtype_of(inputs[name]).name, ("N", *shape[1:]) if shape else ())
            for name, shape in shapes.items()
        )
        key = build.__name__, types
        if key not in cache.sessions:
            values = {name: placeholder(dtype, shape) for name, dtype, shape in types}
            if cache.device.is_host:
                if key not in cache.graphs:
                    cache.graphs[key] = self._model(build, values).SerializeToString()
                cache.sessions[key] = Session(cache.graphs[key], cache.device)
            else:  # a device's graph is its own, and stays out of pickles
                cache.sessions[key] = compiled(self._function(build, values), cache.device)
        # Each set of the caller's own buffers gets a binding, so alternating two is free.
        slot = key, tuple(value.data_ptr() for value in out.values())
        binding = cache.bindings.pop(slot, None) or Binding(cache.sessions[key])
        cache.bindings[slot] = binding
        if len(cache.bindings) > _MAX_BINDINGS:
            cache.bindings.popitem(last=False)
        return binding(inputs, out)

    def __getstate__(self) -> dict[str, Any]:
        settings = {name: value for name, value in vars(self).items() if name != "_compiled"}
        cache = vars(self).get("_compiled")
        graphs = dict(cache.graphs) if cache and cache.settings == snapshot_of(self) else {}
        return {"format": FORMAT, "settings": settings, "graphs": graphs}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(type(self).__name__, state["format"], FORMAT)
        super().__setstate__(state["settings"])
        if state["graphs"]:
            self._cache.restart(snapshot_of(self))
            self._cache.graphs.update(state["graphs"])


class _Cache:
    """What a component has compiled for its present settings."""

    def __init__(self) -> None:
        self.device = resolve_device("cpu")
        self.restart(None)

    def restart(self, settings: Any) -> None:
        self.settings = settings
        self.graphs: dict[Any, bytes] = {}
        self.sessions: dict[Any, Session] = {}
        self.bindings: OrderedDict[Any, Binding] = OrderedDict()


def as_tensor(data: Any, dtype: Any = None) -> Tensor:
    """An OrtValue as it is, and anything else as an array."""
    return data if isinstance(data, OrtValue) else np.asarray(data, dtype)


def check_number(name: str, value: Any, interval: str, kind: type = Real) -> None:
    """Raise unless the value is a number in an interval, such as ``"(0, inf)"``."""
    low, high = (float(bound) for bound in interval[1:-1].split(","))
    if isinstance(value, kind) and not isinstance(value, bool):
        number: Any = value
        above = number > low or (interval[0] == "[" and number == low)
        if above and (number < high or (interval[-1] == "]" and number == high)):
            return
    what = "a number" if kind is Real else "an integer"
    bounds = f"of at least {low:g}" if high == math.inf and "[" in interval else f"in {interval}"
    raise ValueError(f"{name} must be {what} {bounds}, not {value!r}.")


def check_patterns(name: str, patterns: Any) -> None:
    """Raise unless the value is None, or one or more names or patterns of weights."""
    listed = isinstance(patterns, list | tuple | set) and all(isinstance(p, str) for p in patterns)
    if not (listed or patterns is None or isinstance(patterns, str)):
        raise ValueError(f"{name} must be a list of names or patterns, not {patterns!r}.")


def check_format(what: str, found: int, known: int) -> None:
    if found > known:
        raise ValueError(
            f"this {what} was stored in format {found} by a newer onnxcustom; this one reads "
            f"formats up to {known}. Upgrade onnxcustom."
        )
