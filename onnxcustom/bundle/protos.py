"""Small edits of a graph's own messages, in place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import onnx

from onnxcustom.bundle import storage


def drop_unneeded(model: onnx.ModelProto, wanted: Iterable[str]) -> None:
    """Keep what these tensors are computed from. The inputs all stay, so the same X serves."""
    graph = model.graph
    makers = {name: node for node in graph.node for name in node.output if name}
    needed, pending = set(), list(wanted)
    while pending:
        if (name := pending.pop()) and name not in needed:
            needed.add(name)
            pending += list_inputs(makers[name]) if name in makers else ()
    dropped = {tensor.name for tensor in graph.initializer} - needed
    remove(graph.node, lambda node: needed.isdisjoint(node.output))
    remove(graph.initializer, lambda tensor: tensor.name in dropped)
    remove(graph.input, lambda info: info.name in dropped)
    remove(graph.value_info, lambda info: info.name not in needed)
    count = 0
    while count != (count := len(model.functions)):  # one may be called only by another that is not
        called = {(n.domain, n.op_type) for scope in storage.scopes(model) for n in scope.node}
        remove(model.functions, lambda f, called=called: (f.domain, f.name) not in called)


def remove(items: Any, is_unwanted: Callable[..., bool]) -> None:
    for position in reversed(range(len(items))):
        if is_unwanted(items[position]):
            del items[position]


def list_inputs(node: onnx.NodeProto) -> list[str]:
    """List a node's inputs, and those of its subgraphs."""
    names = list(node.input)
    for graph in storage.nested_scopes(*storage.subgraphs(node)):
        names += [name for inner in graph.node for name in inner.input]
        names += [output.name for output in graph.output]
    return names


def list_names(graph: onnx.GraphProto) -> set[str]:
    """List the names of the tensors and nodes in a graph and its subgraphs."""
    names = set()
    for scope in storage.nested_scopes(graph):
        names |= {item.name for item in (*scope.input, *scope.initializer, *scope.node)}
        names |= {name for node in scope.node for name in node.output}
    return names - {""}


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for scope in storage.nested_scopes(graph):
        for item in (*scope.input, *scope.output, *scope.value_info, *scope.initializer):
            item.name = names.get(item.name, item.name)
        for node in scope.node:
            node.name = names.get(node.name, node.name)
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
