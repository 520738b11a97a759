"""Looking around in a bundle's own nodes, and adding some in its own opset."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxcustom.bundle import storage
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.graph.schemas import read_attribute


@dataclass(eq=False)
class Place:
    """A node, and the nodes around it."""

    node: onnx.NodeProto
    graph: onnx.GraphProto
    makers: MutableMapping[str, Place] = field(repr=False)
    """By tensor, in this graph and in those that enclose it."""
    readers: list[Place] = field(default_factory=list, repr=False)
    """The nodes that read its first output."""

    @property
    def op_type(self) -> str:
        return self.node.op_type

    @property
    def name(self) -> str:
        """What the node is called once it is traced."""
        return self.node.name or self.node.output[0]

    def input(self, position: int) -> str:
        """Return the name of an input, which is empty if that is left out."""
        return self.node.input[position] if position < len(self.node.input) else ""

    def maker(self, position: int, *op_types: str) -> Place | None:
        """Find the node that makes an input, if it is one of these operators."""
        found = self.makers.get(self.input(position))
        return found if found is not None and found.op_type in op_types else None

    def only_reader(self, *op_types: str) -> Place | None:
        found = self.readers
        return found[0] if len(found) == 1 and found[0].op_type in op_types else None

    @property
    def attributes(self) -> dict[str, Any]:
        """Its settings. A tensor is left out, since the bundle may hold its data instead."""
        return {x.name: read_attribute(x) for x in self.node.attribute if not x.HasField("t")}


def _list_places(graph: onnx.GraphProto, outer: MutableMapping[str, Place]) -> Iterator[Place]:
    makers = ChainMap({}, outer)
    own = [Place(node, graph, makers) for node in graph.node]
    makers.update({name: place for place in own for name in place.node.output if name})
    for place in own:
        for name in {*place.node.input} & makers.keys():
            if makers[name].node.output[0] == name:
                makers[name].readers.append(place)
        yield place
        for inner in storage.subgraphs(place.node):
            yield from _list_places(inner, makers)


class Editor:
    """A copy of a bundle's graph. New nodes gather until they are put beside an old one."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.model = bundle, bundle.structure()
        self.places = list(_list_places(self.model.graph, {}))
        self.holders = storage.holders(self.model)
        self.stem = "lora"
        """What the names of new nodes start with."""
        self._taken = {*bundle.arrays, *(info.name for info in self.model.graph.input)}
        self._taken |= {name for p in self.places for name in (p.name, *p.node.output)}
        self._added: dict[str, np.ndarray] = {}
        self._pending: list[onnx.NodeProto] = []
        self._following: dict[Place | None, list[onnx.NodeProto]] = {}

    def stored(self, name: str) -> np.ndarray | None:
        """Return the array of this name, unless there is none or subgraphs have several."""
        return None if f"{name}#2" in self.bundle.arrays else self.bundle.arrays.get(name)

    def make_name(self, word: str) -> str:
        name, count = f"{self.stem}_{word}", 1
        while name in self._taken:
            count += 1
            name = f"{self.stem}_{word}_{count}"
        self._taken.add(name)
        return name

    def store(self, array: Any, name: str = "") -> str:
        """Make an array an initializer."""
        name = name or self.make_name("constant")
        self._added[name] = np.asarray(array)
        return name

    def add(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Make a node, and give the name of its output."""
        return self.add_many(op_type, inputs, [output or self.make_name("output")], **attributes)[0]

    def add_many(
        self, op_type: str, inputs: tuple[str, ...], outputs: list[str], **attributes: Any
    ) -> list[str]:
        node = helper.make_node(op_type, inputs, outputs, self.make_name(op_type), **attributes)
        self._pending.append(node)
        return outputs

    def put_after(self, place: Place | None) -> None:
        """Say where the nodes that have gathered go. None is the start of the main graph."""
        self._following.setdefault(place, []).extend(self._pending)
        self._pending = []

    def take_output(self, place: Place) -> tuple[str, str]:
        """Free the name of a node's output for a new node. Gives that name and the new one."""
        old = place.node.output[0]
        place.node.output[0] = self.make_name("base")
        return old, place.node.output[0]

    def become(
        self, place: Place, op_type: str, *inputs: str, output: str = "", **attributes: Any
    ) -> str:
        """Turn a node into another of the same name, and give the name of its new output."""
        output = output or self.make_name("output")
        place.node.CopyFrom(helper.make_node(op_type, inputs, [output], place.name, **attributes))
        return output

    def finish(self) -> Bundle:
        for place in reversed(self.places):
            if nodes := self._following.get(place):
                siblings = place.graph.node
                position = next(i for i, node in enumerate(siblings) if node is place.node)
                for node in reversed(nodes):
                    siblings.insert(position + 1, node)
        for node in reversed(self._following.get(None, [])):
            self.model.graph.node.insert(0, node)
        return self.bundle.with_initializers(self.model, self._added)
