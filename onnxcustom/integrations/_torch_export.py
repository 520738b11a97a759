"""One call of a PyTorch module as a graph, whose inputs include the parameters and buffers."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.compiler.pipeline import Stage, Target, run_passes
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.tracing import trace
from onnxcustom.graph import Function
from onnxcustom.graph.schemas import OPSET
from onnxcustom.integrations._torch_semantics import AsInTraining, activate_dropout, check_autograd

Tensors = Mapping[str, torch.Tensor]
_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)


class Nest:
    """Tuples, lists and dicts with the tensors taken out. It compares by all that is left."""

    def __init__(self, nested: Any, what: str) -> None:
        leaves, self._spec = tree_flatten(nested)
        for leaf in leaves:
            if not isinstance(leaf, (torch.Tensor, *_PLAIN)):
                raise TypeError(
                    f"{what} must be tensors, numbers, strings, None, or tuples, lists and dicts "
                    f"of those, not {type(leaf).__name__}."
                )
        self.tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self._leaves = [... if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    @property
    def signature(self) -> Hashable:
        return self._spec, repr(self._leaves)

    def filled(self, tensors: Sequence[torch.Tensor]) -> Any:
        given = iter(tensors)
        return tree_unflatten([next(given) if x is ... else x for x in self._leaves], self._spec)

    def emptied(self) -> Nest:
        self.tensors = []
        return self


class Call:
    """The tensors that a module reads when it is called with these arguments."""

    def __init__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.module = module
        self.arguments = Nest((args, dict(sorted(kwargs.items()))), "the arguments")
        self.parameters, self.buffers = (
            dict(module.named_parameters()),
            dict(module.named_buffers()),
        )
        self.state: Tensors = self.parameters | self.buffers
        self.tensors = [*self.arguments.tensors, *self.state.values()]

    @property
    def signature(self) -> Hashable:
        """All that an export depends on, except the sizes of the arguments."""
        return (
            tuple((id(part), part.training) for part in self.module.modules()),
            self.arguments.signature,
            tuple((x.dtype, x.ndim, x.device) for x in self.arguments.tensors),
            tuple((name, x.dtype, x.shape, x.device) for name, x in self.state.items()),
        )

    def describe(self, position: int) -> str:
        names = ["an argument"] * len(self.arguments.tensors) + [repr(name) for name in self.state]
        return names[position]


class Export:
    """A graph from a call's tensors, by number, to its results and the buffers that change."""

    def __init__(self, call: Call) -> None:
        returned: list[Nest] = []
        program, model = _export(_Pure(call, returned.append), call)
        self.results = returned[-1]
        graph = trace(Bundle.load(model), adjust=activate_dropout)
        inputs = {str(i): value for i, value in enumerate(graph.inputs.values())}
        traced = Function(inputs, graph.outputs)
        training = run_passes(Stage.FORWARD, traced, Target(mode="as exported"))
        values = [training.outputs[name] for name in graph.outputs]
        count = len(values) - len(inputs)
        outputs = {f"result {i}": value for i, value in enumerate(values[:count])}
        self.result_names = list(outputs)
        self.updated: dict[str, str] = {}
        """For the outputs that are new values of buffers, the names of those."""
        first_buffer = len(inputs) - len(call.buffers)
        for i, (before, after) in enumerate(zip(inputs.values(), values[count:])):
            if after is before:
                continue
            if i < first_buffer:
                raise UnsupportedModelError(
                    f"the module changes {call.describe(i)} in place; only buffers may change."
                )
            outputs[f"buffer {i}"] = after
            self.updated[f"buffer {i}"] = list(call.buffers)[i - first_buffer]
        self.function = Function(training.inputs, outputs)
        nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        examples = [nodes[name].meta["val"] for name in program.graph_signature.user_inputs]
        self._traced = examples[: len(call.arguments.tensors)]

    def takes(self, arguments: Sequence[torch.Tensor]) -> bool:
        """Whether all that the trace assumed about sizes holds for these arguments too."""
        if not self._traced:
            return True
        sizes = self._traced[0].fake_mode.shape_env
        dense = [torch.empty(x.shape, device="meta") for x in arguments]
        return bool(sizes.evaluate_guards_for_args(self._traced, dense, ignore_static=False))


class _Pure(nn.Module):
    """A call as a function of its tensors. It returns the results, then what became of each."""

    def __init__(self, call: Call, record: Callable[[Nest], None]) -> None:
        super().__init__()
        self.call, self._record = call, record  # the exporter undoes changes to attributes
        self.training = False  # the exporter warns otherwise; the module keeps its own mode

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        call, count = self.call, len(self.call.arguments.tensors)
        copies = [x.clone() for x in tensors]
        state = dict(zip(call.state, copies[count:]))
        args, kwargs = call.arguments.filled(copies[:count])
        with AsInTraining() as mode:
            returned = torch.func.functional_call(call.module, state, args, kwargs)
        mode.check_writes()
        results = Nest(returned, "the results")
        check_autograd(outputs := results.tensors)
        self._record(results.emptied())
        return [*outputs, *copies[:count], *state.values()]


def _export(pure: _Pure, call: Call) -> tuple[Any, Any]:
    count, first_buffer = len(call.arguments.tensors), len(call.tensors) - len(call.buffers)
    place = call.tensors[0].device.type if call.tensors else "cpu"
    # Every float requires a gradient here, so that one export serves whichever do later.
    with torch.inference_mode(False), _attributes_kept(call.module), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # the exporter's own use of PyTorch
        examples = [
            torch.empty_like(x, memory_format=torch.contiguous_format).requires_grad_(
                x.is_floating_point() and i < first_buffer
            )
            for i, x in enumerate(call.tensors)
        ]
        shapes = [
            {axis: torch.export.Dim.AUTO for axis, n in enumerate(x.shape) if n > 1 and i < count}
            for i, x in enumerate(examples)
        ]
        try:
            with torch.enable_grad(), torch.autocast(place, enabled=False):
                program = torch.export.export(pure, (examples,), dynamic_shapes=(shapes,))
            # Its optimizer is for inference, and would remove the dropout of attention.
            exported = torch.onnx.export(
                program, opset_version=OPSET, optimize=False, verbose=False
            )
        except ValueError:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise UnsupportedModelError(
                f"PyTorch cannot export {type(call.module).__name__}: {reason}\nWrap only the "
                "submodules that it can, such as those that never branch on a tensor's elements."
            ) from error
    assert exported is not None
    return program, exported.model_proto


@contextmanager
def _attributes_kept(module: nn.Module) -> Iterator[None]:
    """What a module stores while it is traced has no elements, and must not stay there."""
    saved = [(vars(part), dict(vars(part))) for part in module.modules()]
    try:
        yield
    finally:
        for attributes, before in saved:
            attributes.clear()
            attributes.update(before)
