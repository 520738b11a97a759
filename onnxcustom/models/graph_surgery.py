"""Giving a model another last layer, or nodes in front of an input, in its own opset."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper, numpy_helper

from onnxcustom.adapters.branches import scale_of
from onnxcustom.bundle import storage
from onnxcustom.bundle.bundle import INITIALIZERS_LEFT_THE_INPUTS, Bundle, factors
from onnxcustom.bundle.protos import drop_unneeded, list_inputs, list_names, remove, rename
from onnxcustom.bundle.validation import opset_of
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph.types import Type
from onnxcustom.messages import few

_OLDEST_OPSET = 9
_AXES_BECAME_AN_INPUT = 18


def graft(bundle: Bundle, layer: onnx.ModelProto, joints: Mapping[str, str], stem: str) -> Bundle:
    """Put a layer's outputs in place of a bundle's own, and drop what is no longer needed.

    `joints` names the tensor that feeds each of the layer's inputs. Apart from ReduceMean, the
    layer may only use operators that are alike from opset 9 on. Its outputs, and the names that
    start with `stem`, are kept, and its other names get `stem` as a prefix. Whatever in the bundle
    has one of those names gets the prefix ``base.``.
    """
    model = bundle.structure()
    before = storage.holders(model)
    drop_unneeded(model, joints.values())
    del model.graph.output[:]
    if _settle_opset(model) < _AXES_BECAME_AN_INPUT:
        _axes_as_attributes(layer.graph)
    made_up = list_names(layer.graph) - {*joints, *(output.name for output in layer.graph.output)}
    rename(layer.graph, {n: f"{stem}/{n}" for n in made_up if not n.startswith(stem)})
    wanted = list_names(layer.graph) - set(joints)
    followers = [name for name in bundle.adapted if bundle.place_of(name)[0] in wanted]
    wanted.update(key for name in followers for key in (*factors(name), scale_of(name)))
    moved = _free_names(model.graph, wanted)
    rename(layer.graph, {joint: moved.get(name, name) for joint, name in joints.items()})
    added = Bundle.load(layer)
    # Pruning and renaming change what arrays are called, but not the messages that hold them.
    old = {id(holder): name for name, holder in before.items()}
    names = {old[id(holder)]: name for name, holder in storage.holders(model).items()}
    adapted, parts = {}, dict[str, tuple[str, int]]()
    for name, scale in bundle.adapted.items():
        matrix, first = bundle.place_of(name)
        # A branch is pruned with its layer, even if a tied embedding keeps the matrix.
        if (factors(name)[0] if bundle.is_quantized(matrix) else matrix) in names:
            adapted[new := names[matrix] + name.removeprefix(matrix)] = scale
            parts |= {new: (names[matrix], first)} if name in bundle.parts else {}
            names.update(zip(factors(name), factors(new)))
    for field in ("node", "initializer", "output"):
        getattr(model.graph, field).extend(getattr(added.structure().graph, field))
    model.ir_version = max(model.ir_version, INITIALIZERS_LEFT_THE_INPUTS)

    def kept(items: Mapping[str, Any]) -> dict[str, Any]:
        return {names[name]: item for name, item in items.items() if name in names}

    return replace(
        bundle,
        skeleton=model.SerializeToString(),
        arrays=kept(bundle.arrays) | dict(added.arrays),
        mirrored=kept(bundle.mirrored),
        adapted=adapted,
        parts=parts,
        frozen=tuple(kept(dict.fromkeys(bundle.frozen))),
        widened=(),
    )


def prepend(bundle: Bundle, front: onnx.ModelProto, stem: str) -> Bundle:
    """Put the nodes of `front` before the bundle's input that has the name of its one input.

    The bundle reads the front's last output there. Operators and names
    are as for `graft`, except that a name which is taken is an error.
    """
    model, (given,) = bundle.structure(), front.graph.input
    _settle_opset(model)
    made_up = list_names(front.graph) - {given.name}
    rename(front.graph, {n: f"{stem}/{n}" for n in made_up if not n.startswith(stem)})
    if taken := (list_names(front.graph) - {given.name}) & list_names(model.graph):
        raise UnsupportedModelError(
            f"the new nodes need the names {few(sorted(taken))}, which the model has. Rename those."
        )
    joint = front.graph.output[-1].name
    rename(model.graph, {given.name: joint})
    next(info for info in model.graph.input if info.name == joint).CopyFrom(given)
    added = Bundle.load(front)
    for position, node in enumerate(front.graph.node):
        model.graph.node.insert(position, node)
    model.graph.initializer.extend(added.structure().graph.initializer)
    model.ir_version = max(model.ir_version, INITIALIZERS_LEFT_THE_INPUTS)
    arrays = {**bundle.arrays, **added.arrays}
    return replace(bundle, skeleton=model.SerializeToString(), arrays=arrays)


def cut_front(bundle: Bundle, joint: str, given: onnx.ValueInfoProto) -> Bundle:
    """Undo `prepend`: the input that was `given` takes the place of the front's last tensor."""
    model = bundle.structure()
    remove(model.graph.node, lambda node: joint in node.output)
    next(info for info in model.graph.input if info.name == given.name).CopyFrom(given)
    rename(model.graph, {joint: given.name})
    # The front's nodes still read that input, but no output needs them.
    return prune(replace(bundle, skeleton=model.SerializeToString()))


def cut_tail(
    bundle: Bundle, ends: Sequence[str], types: Mapping[str, Type]
) -> tuple[Bundle, bytes]:
    """End a model at these tensors. Also return the nodes after them, as a model for `put_tail`."""
    model, tail = bundle.structure(), bundle.to_onnx({})
    del model.graph.output[:]
    model.graph.output.extend(helper.make_value_info(k, types[k].to_proto()) for k in ends)
    bundle = prune(replace(bundle, skeleton=model.SerializeToString()))
    graph, kept = tail.graph, list_names(bundle.structure().graph)
    remove(graph.node, lambda node: not kept.isdisjoint(node.output))
    remove(graph.initializer, lambda tensor: tensor.name in kept)
    read = {name for node in graph.node for name in list_inputs(node)} | {*ends}
    del graph.input[:], graph.value_info[:], tail.metadata_props[:]
    graph.input.extend(helper.make_value_info(k, types[k].to_proto()) for k in sorted(read & kept))
    return bundle, tail.SerializeToString()


def put_tail(bundle: Bundle, tail: bytes) -> Bundle:
    """Undo `cut_tail`. The nodes keep their names, by which people cut models for devices."""
    layer = onnx.ModelProto.FromString(tail)
    bundle = graft(bundle, layer, {info.name: info.name for info in layer.graph.input}, "")
    model = bundle.structure()
    known = {(f.domain, f.name) for f in model.functions}
    model.functions.extend(f for f in layer.functions if (f.domain, f.name) not in known)
    return replace(bundle, skeleton=model.SerializeToString())


def prune(bundle: Bundle) -> Bundle:
    """Drop the nodes and the tensors that no output needs."""
    model = bundle.structure()
    before = storage.holders(model)
    drop_unneeded(model, [output.name for output in model.graph.output])
    old = {id(holder): name for name, holder in before.items()}
    held = {k: bundle.arrays[old[id(holder)]] for k, holder in storage.holders(model).items()}
    loose = {name: array for name, array in bundle.arrays.items() if name not in before}
    return replace(bundle, skeleton=model.SerializeToString(), arrays=held | loose)


def _free_names(graph: onnx.GraphProto, wanted: set[str]) -> dict[str, str]:
    """Rename what has one of the wanted names, and say how."""
    if inputs := wanted & ({i.name for i in graph.input} - {t.name for t in graph.initializer}):
        raise UnsupportedModelError(
            f"the new layer needs the names {sorted(inputs)}, which inputs have. Rename those."
        )
    defined, moved = list_names(graph), {}
    for name in wanted & defined:
        moved[name] = name
        while moved[name] in defined:
            moved[name] = f"base.{moved[name]}"
    rename(graph, moved)
    return moved


def _settle_opset(model: onnx.ModelProto) -> int:
    """Return the default opset, after raising or adding one that none of the nodes is in."""
    if (opset := opset_of(model)) >= _OLDEST_OPSET:
        return opset
    if any(node.domain in ("", "ai.onnx") for s in storage.scopes(model) for node in s.node):
        raise UnsupportedModelError(
            f"new nodes need opset {_OLDEST_OPSET} or later, but the model has {opset}. "
            "Convert it with onnx.version_converter."
        )
    entries = [entry for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    for entry in entries or [model.opset_import.add(domain="")]:
        entry.version = _OLDEST_OPSET
    return _OLDEST_OPSET


def _axes_as_attributes(graph: onnx.GraphProto) -> None:
    stored, moved = {tensor.name: tensor for tensor in graph.initializer}, set()
    for node in graph.node:
        if node.op_type == "ReduceMean" and len(node.input) > 1:
            moved.add(name := node.input.pop())
            axes = numpy_helper.to_array(stored[name]).tolist()
            node.attribute.append(helper.make_attribute("axes", axes))
    remove(graph.initializer, lambda tensor: tensor.name in moved)
