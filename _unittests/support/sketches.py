"""A model that grows node by node, written with ``onnx.helper`` and run on plain onnxruntime.

It is run on a few sets of inputs as it grows, so every tensor has an array for each run. A size
is a tuple with a number for each run: ``(1, 3)`` must be symbolic, and is 1 in the first.
"""

from dataclasses import dataclass

import numpy as np
import onnx
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from support import session

LARGEST, MOST_AXES = 30, 5


class Unfit(Exception):
    """The runtime cannot run a node, or its results are not fit for finite differences."""


@dataclass(eq=False)
class Tensor:
    name: str
    arrays: list

    @property
    def shape(self):
        return list(zip(*(array.shape for array in self.arrays)))

    @property
    def rank(self):
        return self.arrays[0].ndim

    def declared(self, dims=None):
        first = self.arrays[0]
        if isinstance(first, list):
            return helper.make_tensor_sequence_value_info(self.name, code(first[0].dtype), None)
        return helper.make_tensor_value_info(self.name, code(first.dtype), dims)


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def is_fixed(size):
    return len(set(size)) == 1


class Sketch:
    """With `trains`, each new operand is a weight, the same in all runs; otherwise an input."""

    most_elements = 150

    def __init__(self, draw, runs, trains=False):
        self.draw, self.runs, self.trains = draw, runs, trains
        self.rng = np.random.default_rng(self.integer(0, 2**16))
        self.opset = self.choice([21, 18, 17, 13, 12, 11, 9, 23])
        self.dtype = self.choice([np.float32, np.float32, np.float64])
        self.nodes, self.inputs, self.constants, self.variables, self.pool = [], {}, [], [], []
        self.count = 0

    def choice(self, options):
        return self.draw(st.sampled_from(options))

    def integer(self, low, high):
        if high < low:
            raise Unfit
        return self.draw(st.integers(low, high))

    def flag(self):
        return self.integer(0, 1)

    def shuffled(self, items):
        return self.draw(st.permutations(items))

    def fixed(self, n):
        return (n,) * self.runs

    def size(self):
        """Often 1, now and then 0, and not always the same in all runs."""
        sizes = [2, 3, 1, 2, 3, 1, 4, 2, 3, 1, 4, 0]
        if self.trains or self.integer(0, 2) < 2:
            return self.fixed(self.choice(sizes))
        return tuple(self.choice(sizes) for _ in range(self.runs))

    def sizes(self, low=0, high=4):
        return [self.size() for _ in range(self.integer(low, high))]

    def axis(self, rank):
        return self.integer(-rank if self.opset >= 11 else 0, rank - 1)

    def axes(self, rank, least=1):
        chosen = self.shuffled(range(rank))[: self.integer(least, rank)]
        return [axis - rank * (self.opset >= 11 and self.flag()) for axis in chosen]

    def tensor(self, arrays):
        self.count += 1
        return Tensor(f"t{self.count}", list(arrays))

    def random(self, shape):
        """Arrays of a shape, one for each run."""
        shapes = ([size[run] for size in shape] for run in range(self.runs))
        return [self.rng.uniform(-1.5, 1.5, one).astype(self.dtype) for one in shapes]

    def variable(self, shape):
        """A new tensor to differentiate by."""
        if self.trains and not all(map(is_fixed, shape)):
            raise Unfit
        arrays = self.random(shape)
        if self.trains or (all(map(is_fixed, shape)) and self.flag()):
            self.constants.append(made := self.tensor(arrays[:1] * self.runs))
        else:
            made = self.tensor(arrays)
            self.inputs[made] = self.dims(shape)
        self.variables.append(made)
        return made

    def dims(self, shape):
        """How an input is declared. Equal sizes may share a symbol, or have none."""
        if self.integer(0, 11) == 11:
            return None
        names = (f"n{'_'.join(map(str, size))}" for size in shape)
        return [
            self.choice([size[0]] * 4 * is_fixed(size) + [name, name, name.upper(), None])
            for size, name in zip(shape, names)
        ]

    def constant(self, data, dtype=None):
        """Fixed numbers: stored, or in a Constant node, or only fed at run time."""
        array = np.asarray(data)
        array = array.astype(dtype or (self.dtype if array.dtype.kind == "f" else array.dtype))
        array = array.astype(np.int64) if isinstance(data, list) and not data else array
        made = self.tensor([array] * self.runs)
        kind = self.choice(["stored"] * 4 + ["node"] + ["input"] * (not self.trains))
        if kind == "node":
            value = numpy_helper.from_array(array)
            self.nodes.append(helper.make_node("Constant", [], [made.name], value=value))
        elif kind == "input":
            self.inputs[made] = array.shape
        else:
            self.constants.append(made)
        return made

    def pick(self, low=0, high=MOST_AXES):
        """A float tensor of such a rank, the newest by preference."""
        found = [x for x in self.pool[::-1] if low <= x.rank <= high]
        return self.choice(found[:1] * 2 + found) if found else self.like(None, low, high)

    def like(self, shape, low=0, high=0):
        """A tensor of this shape: often one that is used elsewhere too."""
        shape = self.sizes(low, min(high, 4)) if shape is None else shape
        found = [x for x in self.pool + self.variables if x.shape == shape]
        if found and (self.flag() or (self.trains and not all(map(is_fixed, shape)))):
            return self.choice(found)
        return self.variable(shape)

    def broadcasting(self, shape, widens=True):
        """A shape that broadcasts with this one; unless it `widens`, only towards it."""
        one, found = self.fixed(1), []
        for size in shape[self.choice([0, *range(len(shape) + 1)]) :]:
            if size == one and widens:
                found.append(self.choice([one, self.size()]))
            elif self.trains:
                found.append(self.choice([size, one]) if is_fixed(size) else one)
            else:
                found.append(self.choice([size, size, one, (1, *size[1:]), (*size[:-1], 1)]))
        return self.sizes(0, 1) + found if widens and len(found) == len(shape) else found

    def partner(self, x):
        """Another operand for an elementwise node: `x` itself, an old tensor, or a new one."""
        if self.flag():
            return self.like(self.broadcasting(x.shape))
        fitting = [
            y
            for y in self.pool
            for pairs in [zip(x.shape[::-1], y.shape[::-1])]
            if all(m == n or 1 in (m, n) for a, b in pairs for m, n in zip(a, b))
        ]
        return self.choice([x, *fitting])

    def node(self, op_type, /, *operands, outputs=1, captures=(), **settings):
        """Add a node. Each setting is an attribute or an input, whichever this opset takes."""
        if not onnx.defs.has(op_type, self.opset):
            raise Unfit
        schema, operands = onnx.defs.get_schema(op_type, self.opset), list(operands)
        positions = [formal.name for formal in schema.inputs]
        settings = {key: value for key, value in settings.items() if value is not None}
        for key in [key for key in settings if key not in schema.attributes]:
            if key not in positions:
                raise Unfit
            operands += [None] * (positions.index(key) + 1 - len(operands))
            operands[positions.index(key)] = settings.pop(key)
        operands = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in operands]
        results = [self.tensor([]) for _ in range(outputs)]
        names = ["" if x is None else x.name for x in operands]
        try:
            node = helper.make_node(op_type, names, [y.name for y in results], **settings)
        except ValueError:  # an empty list
            raise Unfit from None
        self._run(node, list(dict.fromkeys(filter(None, [*operands, *captures]))), results)
        self.nodes.append(node)
        return results[0] if outputs == 1 else results

    def _run(self, node, operands, results):
        outputs = [onnx.ValueInfoProto(name=y.name) for y in results]
        graph = helper.make_graph([node], "one", [x.declared() for x in operands], outputs)
        try:
            alone = session(self._stamped(graph), optimize=False)
            feeds = ({x.name: x.arrays[run] for x in operands} for run in range(self.runs))
            found = [alone.run(None, feed) for feed in feeds]
        except Exception:
            raise Unfit from None
        for y, arrays in zip(results, zip(*found)):
            y.arrays = list(arrays)
            if isinstance(arrays[0], list):
                if not all(arrays):
                    raise Unfit
            elif not all(self._is_tame(array) and array.ndim == y.rank for array in arrays):
                raise Unfit

    def grow(self, step):
        """Add what `step` builds, or nothing if any of it is unfit."""
        before = [x.copy() for x in (self.nodes, self.inputs, self.constants, self.variables)]
        try:
            made = step(self)
        except Unfit:
            self.nodes, self.inputs, self.constants, self.variables = before
        else:
            self.pool += made if isinstance(made, list) else [made]

    def ends(self):
        """The tensors that no node reads."""
        read = {name for node in self.nodes for name in node.input}
        return [x for x in self.pool if x.name not in read] or self.pool[-1:]

    def model(self, outputs, fed=()):
        """The model. The stored tensors among `fed` become inputs."""
        inputs = [x.declared(dims) for x, dims in self.inputs.items()]
        inputs += [x.declared(x.arrays[0].shape) for x in self.constants if x in fed]
        stored = [
            numpy_helper.from_array(x.arrays[0], x.name) for x in self.constants if x not in fed
        ]
        declared = [y.declared() for y in outputs]
        return self._stamped(helper.make_graph(self.nodes, "g", inputs, declared, stored))

    def feeds(self, run, fed=()):
        return {x.name: x.arrays[run] for x in (*self.inputs, *fed)}

    def _stamped(self, graph):
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def _is_tame(self, array):
        is_small = array.size <= self.most_elements and array.ndim <= MOST_AXES
        return is_small and (array.dtype.kind != "f" or (abs(array) < LARGEST).all())
