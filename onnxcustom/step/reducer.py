"""Training in several processes at once: what they exchange, and the step cut in two for that."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from onnxcustom.autodiff.rules.arithmetic import nonzero
from onnxcustom.compiler.pipeline import Target
from onnxcustom.compiler.program import Program
from onnxcustom.data.rows import Arrays
from onnxcustom.graph import Function, Next, Value, Values, placeholder
from onnxcustom.graph.tensors import cast
from onnxcustom.passes.modes import DROPOUT_KEY
from onnxcustom.runtime import OrtValue
from onnxcustom.runtime.buffers import allocate, peek, share
from onnxcustom.step.buffers import Buffer
from onnxcustom.step.gradient import Gradient
from onnxcustom.step.objective import LOSS, count_rows, mass_of, mean_of
from onnxcustom.step.state import GRADIENT, Key

Item = TypeVar("Item")


class Reducer:
    """Combines what the processes of a job have. All of them make the same calls, in one order.

    This class is that of a process on its own.
    """

    rank, size = 0, 1
    is_alone = True
    """If so, the step is not cut in two for `add_up`."""

    def add_up(self, array: np.ndarray) -> None:
        """Replace an array by its sum over the processes."""

    def gather(self, item: Item) -> list[Item]:
        """Return every process's item."""
        return [item]

    def first(self, item: Item) -> Item:
        """Return the item of rank 0."""
        return item

    def any(self, vote: bool) -> bool:
        return vote

    def neighbours(self) -> int:
        """Return how many of the processes run on this one's cores, itself included."""
        return 1


ALONE = Reducer()


def split(gradient: Gradient, reducer: Reducer) -> tuple[Function, Gradient]:
    """Split a gradient into what this process adds to some sums, and a function of those sums.

    A summand is a mean over a batch times the weight behind it, or is such a weight. Each is known
    by a number, as an output of the first function and as an input of the second.
    """
    objective, local = gradient.objective, gradient.function
    dtype = np.result_type(np.float32, *(weight.dtype for weight in gradient.weights.values()))
    summands: Values = {}
    sums: Values = {}

    def summed(value: Value, shape: tuple[int, ...] = ()) -> Value:
        number = len(sums)
        summands[number], sums[number] = cast(value, dtype), placeholder(dtype, shape)
        return sums[number]

    def means(shapes: dict[Any, tuple[int, ...]], weight: Value) -> Values:
        weight = cast(weight, dtype)
        inverse, found = 1 / nonzero(summed(weight)), {}
        for name, shape in shapes.items():
            value = local.outputs[name]
            found[name] = cast(summed(cast(value, dtype) * weight, shape) * inverse, value.dtype)
        return found

    by_mass: dict[Any, tuple[int, ...]] = {mean_of(name): () for name in objective.terms}
    by_mass |= {Key(key.weight, GRADIENT): w.shape for key, w in gradient.weights.items()}
    by_rows = {Next(key): statistic.shape for key, statistic in gradient.statistics.items()}
    outputs = means(by_mass, objective.common_mass(local.outputs, "DataParallel"))
    outputs |= means(by_rows, count_rows(objective.function.inputs))
    outputs |= {mass_of(name): summed(local.outputs[mass_of(name)]) for name in objective.terms}
    outputs[LOSS] = objective.total(outputs)

    own = Function(local.inputs, summands)
    if gradient.is_random:  # each process draws its masks from a stream of its own
        key = placeholder(np.int64)
        shifted = own({DROPOUT_KEY: key + reducer.rank * (2**31 // reducer.size)})
        own = Function(own.inputs | {DROPOUT_KEY: key}, shifted)
    state = {name: x for name, x in local.inputs.items() if name not in objective.function.inputs}
    return own, replace(gradient, function=Function(state | sums, outputs))


class Summation:
    """Runs the first function of `split`, and adds up its outputs over the processes.

    `joined` is the second. On a CPU the session writes straight into the array that is added up.
    """

    def __init__(self, own: Function, joined: Function, reducer: Reducer, target: Target) -> None:
        self._program, self._reducer, device = Program(own, target), reducer, target.device
        shapes: Any = {number: joined.inputs[number].shape for number in own.outputs}
        layout = Buffer(shapes, joined.inputs[0].dtype)
        self._dtypes = {name: x.dtype for name, x in own.inputs.items()}
        self._flat = np.zeros(layout.shape, layout.dtype)
        self._sums = layout.unpack(self._flat)
        self._on_device = {
            number: allocate(view.shape, own.outputs[number].dtype, device)
            for number, view in self._sums.items()
            if not device.is_host
        }
        written = self._on_device or {n: share(view, device) for n, view in self._sums.items()}
        self._binding = self._program.bound({}, written)

    def __call__(self, state: dict[Key, OrtValue], stack: Arrays | None) -> dict[Any, np.ndarray]:
        """Add up a stack of one batch, or zeros for None. Return the sums as a stack of one."""
        if stack is None:
            self._flat.fill(0)
        else:
            batch: dict[Any, Any] = {
                key: np.asarray(array[0], self._dtypes.get(key)) for key, array in stack.items()
            }
            self._binding.bind(self._program.named_inputs(batch | state))
            self._binding.run()
            for number, buffer in self._on_device.items():
                self._sums[number][...] = peek(buffer)
        self._reducer.add_up(self._flat)
        return {number: view[None] for number, view in self._sums.items()}
