"""A PyTorch module whose forward and backward passes run in onnxruntime."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

try:
    import onnxscript  # noqa: F401  (PyTorch's exporter needs it)
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"onnxcustom.integrations.torch needs {error.name}. Run: pip install torch onnxscript",
        name=error.name,
    ) from error
from torch import nn

from onnxcustom.autodiff.gradient import derive
from onnxcustom.autodiff.sweep import carrying
from onnxcustom.compiler.halves import BoundProgram, Buffers, Halves, Tape
from onnxcustom.compiler.pipeline import Target
from onnxcustom.graph.custom_gradient import strip_custom_gradients
from onnxcustom.integrations._torch_export import Call, Export
from onnxcustom.passes.modes import DROPOUT_KEY
from onnxcustom.runtime import Device, OrtValue, resolve_device
from onnxcustom.runtime.buffers import adopt, lend

__all__ = ["OrtModule"]
_SHARED = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")


class OrtModule(nn.Module):
    """Run a module's forward and backward passes in onnxruntime, inside a PyTorch loop.

    The module is exported on first use, and again for another mode or kind of arguments.
    Parameters, buffers and submodules are the original's own, under the same names, and any
    other attribute is read from and written to the original.

    Parameters
    ----------
    module : torch.nn.Module
        It runs on the device of its tensors, with PyTorch's number of threads.

    Attributes
    ----------
    module : torch.nn.Module
        The original.

    Examples
    --------
    >>> import torch
    >>> from onnxcustom.integrations.torch import OrtModule
    >>> layer = OrtModule(torch.nn.Linear(2, 1))
    >>> layer(torch.tensor([[1.0, 2.0], [3.0, 4.0]])).sum().backward()
    >>> layer.module.weight.grad
    tensor([[4., 6.]])
    """

    module: nn.Module
    _cache: _Cache

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"OrtModule takes a torch.nn.Module, not {type(module).__name__}.")
        module = module.module if isinstance(module, OrtModule) else module
        super().__init__()
        # The original is not registered as a child: that would prefix every name.
        self.__dict__.update({name: vars(module)[name] for name in _SHARED})
        self.__dict__.update(module=module, _cache=_Cache())
        del self.__dict__["training"]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the original returns for these arguments.

        They are tensors, numbers, strings and None, nested in tuples, lists and dicts.
        """
        call = Call(self.module, args, kwargs)
        compiled = self._cache.find(call)
        tensors = compiled.run(call)
        export = compiled.export
        with torch.no_grad():
            for name, new in zip(export.updated.values(), tensors[len(export.result_names) :]):
                _assign(call.buffers[name], new)
        return export.results.filled(tensors)

    @property
    def n_exports(self) -> int:
        """How often the module has been exported."""
        return self._cache.n_exports

    def clear_exports(self) -> None:
        """Export again on the next call; needed after changing a submodule's settings or hooks."""
        self._cache.clear()

    def __getattr__(self, name: str) -> Any:
        if "module" not in vars(self) or name.startswith("__"):  # pickle and copy look for those
            raise AttributeError(name)
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "module" not in vars(self) or name in vars(self) or hasattr(nn.Module, name):
            object.__setattr__(self, name, value)
            return
        setattr(self.module, name, value)
        if name != "training" and name not in self._buffers:
            self.clear_exports()

    def __repr__(self) -> str:
        return f"OrtModule({self.module!r})"

    # The original may override these, or have hooks on them.

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self.module.apply(fn)
        return self

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        self.module._apply(fn, recurse)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.module._load_from_state_dict(*args, **kwargs)


def _assign(buffer: torch.Tensor, new: torch.Tensor) -> None:
    if buffer.shape == new.shape and buffer.dtype == new.dtype:
        buffer.copy_(new)
    else:
        buffer.data = new


class _Cache:
    """The exports so far. A copy or a pickle of it is empty."""

    def __init__(self) -> None:
        self.n_exports = 0
        self.clear()

    def clear(self) -> None:
        self._exports: dict[Hashable, list[_Compiled]] = {}

    def find(self, call: Call) -> _Compiled:
        candidates = self._exports.setdefault(call.signature, [])
        for compiled in candidates:
            if compiled.takes(call.arguments.tensors):
                return compiled
        candidates.append(_Compiled(call))
        self.n_exports += 1
        return candidates[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cache, ()


class _Compiled:
    """An export, with sessions for each set of tensors that require a gradient."""

    def __init__(self, call: Call) -> None:
        places = {str(x.device) for x in call.tensors} or {"cpu"}
        if len(places) > 1:
            raise ValueError(f"the module and its arguments are on several devices: {places}.")
        self.device = resolve_device(places.pop())
        self.export = Export(call)
        self._taken = {tuple(x.shape for x in call.arguments.tensors): True}
        self._passes: dict[tuple[str, ...], _Passes] = {}

    def takes(self, arguments: Sequence[torch.Tensor]) -> bool:
        shapes = tuple(x.shape for x in arguments)
        if shapes not in self._taken:
            self._taken[shapes] = self.export.takes(arguments)
        return self._taken[shapes]

    def run(self, call: Call) -> Sequence[torch.Tensor]:
        tensors = {str(i): x for i, x in enumerate(call.tensors)}
        recording = torch.is_grad_enabled()
        wrt = tuple(name for name, x in tensors.items() if recording and x.requires_grad)
        if wrt not in self._passes:
            self._passes[wrt] = _Passes(self.export, wrt, self.device)
        if DROPOUT_KEY in self.export.function.inputs:
            tensors[DROPOUT_KEY] = torch.randint(2**31 - 1, (), device=str(self.device))
        return self._passes[wrt](tensors)


class _Passes:
    """The sessions of one export, for one set of tensors that require a gradient."""

    def __init__(self, export: Export, wrt: Sequence[str], device: Device) -> None:
        graph, target = export.function, Target(device, torch.get_num_threads())
        self.device, self.outputs = device, list(graph.outputs)
        self.updated = {name.removeprefix("buffer ") for name in export.updated}
        self.sources: dict[str, set[str]] = {}
        """For each result that has a gradient, the tensors which that goes to."""
        for result in export.result_names:
            by = [graph.inputs[name] for name in wrt]
            live = carrying([graph.outputs[result]], by, only_reaching=True)
            if live and graph.outputs[result].type.is_float:
                self.sources[result] = {name for name in wrt if graph.inputs[name] in live}
        self.wrt = [name for name in wrt if any(name in found for found in self.sources.values())]
        if self.wrt:
            derivative = derive(graph, self.wrt, list(self.sources))
            self.halves = Halves(derivative.rewritten(strip_custom_gradients), target)
        else:
            self.program = BoundProgram(graph.rewritten(strip_custom_gradients), target)

    def __call__(self, tensors: dict[str, torch.Tensor]) -> Sequence[torch.Tensor]:
        if self.wrt:
            return _Function.apply(self, tensors, *(tensors[name] for name in self.wrt))
        return [_to_torch(value) for value in self.program(self.buffers(tensors), {}).values()]

    def buffers(self, tensors: dict[str, torch.Tensor]) -> Buffers:
        dense = {name: x.detach().contiguous() for name, x in tensors.items()}
        if not self.device.is_host:  # the runtime does not wait for PyTorch's stream
            torch.cuda.synchronize(self.device.index)
        return {name: adopt(x, self.device) for name, x in dense.items()}


def _to_torch(value: OrtValue) -> torch.Tensor:
    return torch.from_dlpack(lend(value))


class _Function(torch.autograd.Function):
    """The tape goes to autograd, which frees it, and notices if a tensor on it is overwritten."""

    @staticmethod
    def forward(
        ctx: Any, passes: _Passes, tensors: dict[str, torch.Tensor], *wrt: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        outputs, tape = passes.halves.forward(passes.buffers(tensors), {})
        saved = {
            name: tensors[name].clone() if name in passes.updated else tensors[name]
            for name in passes.halves.reads
        }
        saved |= {k: _to_torch(value) for k, value in tape.buffers.items() if k not in saved}
        results = {name: _to_torch(value) for name, value in outputs.items()}
        ctx.save_for_backward(*saved.values())
        ctx.mark_non_differentiable(*(y for k, y in results.items() if k not in passes.sources))
        ctx.set_materialize_grads(False)
        ctx.passes, ctx.entries = passes, list(saved)
        ctx.types = {name: (y.shape, y.dtype, y.device) for name, y in results.items()}
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *arriving: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("OrtModule has no second derivative; use .module for create_graph.")
        passes: _Passes = ctx.passes
        seeds = {name: g for name, g in zip(passes.outputs, arriving) if g is not None}
        reached = {name for result in seeds for name in passes.sources.get(result, ())}
        for name in passes.sources.keys() - seeds:
            shape, dtype, device = ctx.types[name]
            seeds[name] = torch.zeros(shape, dtype=dtype, device=device)
        tape = Tape(passes.buffers(dict(zip(ctx.entries, ctx.saved_tensors))))
        found = passes.halves.backward(tape, passes.buffers(seeds), {})
        return None, None, *(_to_torch(found[k]) if k in reached else None for k in passes.wrt)
