"""The ``engine="ort-training"`` of `ForwardBackward`: gradients by onnxruntime-training."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcustom.autodiff.sweep import carrying
from onnxcustom.compiler.halves import Buffers
from onnxcustom.compiler.ort_training_operators import check_nodes, restated
from onnxcustom.compiler.pipeline import Target
from onnxcustom.compiler.program import threads_for
from onnxcustom.exceptions import ProviderError, UnsupportedModelError
from onnxcustom.graph import Function
from onnxcustom.graph.cost import seconds
from onnxcustom.graph.export import to_model
from onnxcustom.runtime import OrtValue, Session
from onnxcustom.runtime.buffers import dtype_of, peek, shape_of, upload
from onnxcustom.runtime.sessions import NATIVE, RUNTIME_ERRORS, failure


@dataclass(frozen=True)
class _Run:
    """A run that has stopped half-way. It does not own its inputs, so they are held here."""

    state: Any
    feeds: Buffers
    outputs: Buffers


class Agent:
    """One graph, which onnxruntime-training runs up to its outputs and resumes later."""

    def __init__(self, graph: Function, wrt: Sequence[str], target: Target) -> None:
        if not hasattr(NATIVE, "OrtModuleGraphBuilder"):
            raise ProviderError(
                "engine='ort-training' needs onnxruntime-training in place of onnxruntime, on "
                "Python 3.11 or 3.12. Run: pip uninstall -y onnxruntime && pip install "
                "onnxruntime-training-cpu==1.19.2 onnx==1.16.2"
            )
        device, graph = target.device, graph.rewritten(restated)
        results = list(graph.outputs.values())
        live = carrying(results, [graph.inputs[name] for name in wrt], only_reaching=True)
        check_nodes(results, live)
        self._device, self._wrt, self._outputs = device, list(wrt), list(graph.outputs)
        # Its own names end in "_grad", which the user's might too.
        inputs = {k: f"input{i}" for i, k in enumerate(graph.pruned().inputs)}
        self._reached = [name for name in wrt if graph.inputs[name] in live]
        if not self._reached:
            raise UnsupportedModelError(f"no output has a gradient by any of {self._wrt}.")
        model = to_model(
            {alias: graph.inputs[name] for name, alias in inputs.items()},
            {f"output{i}": value for i, value in enumerate(results)},
        )
        built, info = _build(model.SerializeToString(), [inputs[k] for k in self._reached])
        self._session = Session(
            built, device, threads_for(3 * seconds(results, {}), target.n_threads)
        )
        aliases = {alias: name for name, alias in inputs.items()}
        self._inputs = [aliases[alias] for alias in self._session.input_names]
        by_output = {info.user_input_grad_names[inputs[name]]: name for name in self._reached}
        self._gradients = [by_output[output] for output in self._session.output_names]
        unseeded = info.output_grad_indices_non_differentiable
        self._seeds = [name for i, name in enumerate(self._outputs) if i not in unseeded]
        self._agent: tuple[Any, Any] = None, None
        self.n_binds = 0

    def _current(self) -> Any:
        """The agent for this process's session: a forked child has a new one."""
        session, place = self._session, self._device.native()
        if self._agent[0] is not session.native:
            agent = NATIVE.TrainingAgent(
                session.native._sess,
                session.input_names,
                [place] * len(self._outputs),
                session.output_names,
                [place] * len(session.output_names),
                self._device.index,
            )
            self._agent = session.native, agent
        return self._agent[1]

    def forward(self, feeds: Buffers, out: Buffers) -> tuple[dict[Any, OrtValue], _Run]:
        state = NATIVE.PartialGraphExecutionState()
        given = [feeds[name] for name in self._inputs]
        found = self._run(self._current().run_forward, given, out, state, None)
        outputs = dict(zip(self._outputs, found))
        # The rest of the run reads these very buffers, and the caller may write to its own.
        copies = {name: upload(peek(value), self._device) for name, value in outputs.items()}
        return copies, _Run(state, feeds, outputs)

    def backward(self, run: _Run, seeds: Buffers, out: Buffers) -> dict[str, OrtValue]:
        # Copies: it may compute in the buffers that it is given, and hand them back as results.
        given = [
            upload(peek(seeds[k]), self._device) if k in seeds else self._zeros(run.outputs[k])
            for k in self._seeds
        ]
        gradients = self._run(self._current().run_backward, given, out, run.state)
        found = dict(zip(self._gradients, gradients))
        for name, g in found.items():
            if shape_of(g) != shape_of(run.feeds[name]):
                raise UnsupportedModelError(
                    f"onnxruntime-training gives {name!r} a gradient of another shape, "
                    f"{shape_of(g)}. Use engine='onnx'."
                )
        return {k: found[k] if k in found else self._zeros(run.feeds[k]) for k in self._wrt}

    def _run(self, half: Any, given: list[OrtValue], out: Buffers, *state: Any) -> list[OrtValue]:
        if out:
            raise ValueError("engine='ort-training' allocates its own results; leave out `out`.")
        feeds, fetches = NATIVE.OrtValueVector(), NATIVE.OrtValueVector()
        for value in given:
            feeds.push_back(value._get_c_value())
        self.n_binds += len(given)
        try:
            half(feeds, fetches, *state)
        except RUNTIME_ERRORS as error:
            raise failure(error) from error
        return [OrtValue(fetches[i]) for i in range(len(fetches))]

    def _zeros(self, like: OrtValue) -> OrtValue:
        return upload(np.zeros(shape_of(like), dtype_of(like)), self._device)


def _build(model: bytes, wrt: list[str]) -> tuple[bytes, Any]:
    """The gradient model, and what the builder says of its inputs and outputs."""
    configuration = NATIVE.OrtModuleGraphBuilderConfiguration()
    configuration.input_names_require_grad = wrt
    configuration.build_gradient_graph = True
    configuration.loglevel = NATIVE.Severity.FATAL
    builder = NATIVE.OrtModuleGraphBuilder()
    try:
        builder.initialize(model, configuration)
        builder.build(NATIVE.TrainingGraphTransformerConfiguration())
    except RUNTIME_ERRORS as error:
        raise UnsupportedModelError(
            f"onnxruntime-training cannot build this gradient; use engine='onnx'. It says: {error}"
        ) from error
    return builder.get_gradient_model(), builder.get_graph_info()
