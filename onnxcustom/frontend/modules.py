"""Which PyTorch module each layer of an exported model was, as far as its names tell."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from onnxcustom.bundle import storage
from onnxcustom.graph.traits import CONVERSIONS

GENAI = "onnxruntime-genai"
"""The producer of the models that its builder writes."""
PROJECTION = "_qkv_projection"
"""Ends the name of the queries, keys and values, where an adapter has opened an attention node."""
_LAYER = re.compile(r".*(MatMul|Gemm|Conv).*|Gather|GatherBlockQuantized|Q?Attention")
_SCOPE = re.compile(
    r"(?:fused )?/(.+?)/(?:MatMul|Gemm|Conv(?:Transpose)?|Gather\w*)(?:_\w+)?(/.*)?"
)
_PARAMETER = re.compile(r"([\w.]+)\.(?:weight|bias)(?:_\w+)?")
_SCOPES_OF_DYNAMO = "pkg.torch.onnx.name_scopes"
_CARRIERS = (*CONVERSIONS, "Reshape", "Transpose")
_CODES = {getattr(onnx.TensorProto, f"{u}INT{bits}") for u in ("", "U") for bits in (4, 8, 16)}
# The module that follows an attention: what the projections before it are called in that family.
_PROJECTIONS = {
    "c_proj": ("c_attn",),
    "o": ("q", "k", "v"),
    "o_proj": ("q_proj", "k_proj", "v_proj"),
    "out_lin": ("q_lin", "k_lin", "v_lin"),
    "out_proj": ("q_proj", "k_proj", "v_proj"),
}


@dataclass(frozen=True)
class Module:
    """A module, which computes the parts from `start` to `stop` of a layer's outputs."""

    name: str
    start: int = 0
    stop: int = 1
    parts: int = 1

    def columns(self, width: int) -> slice:
        """Its outputs, among the `width` that the layer has."""
        return slice(width * self.start // self.parts, width * self.stop // self.parts)

    def is_called(self, word: str) -> bool:
        """As in PEFT, a word matches the whole name, or its end after a dot."""
        return f".{self.name}".endswith(f".{word}")


def modules_of(model: onnx.ModelProto) -> dict[str, tuple[Module, ...]]:
    """By the name of a layer's node, its module; or several, where their matrices were joined."""
    found: dict[str, tuple[Module, ...]] = {}
    matrices = {
        name: holder
        for name, holder in storage.holders(model).items()
        if isinstance(holder, onnx.TensorProto) and len(holder.dims) > 1
    }
    integers = {name for name, holder in matrices.items() if holder.data_type in _CODES}
    for scope in storage.scopes(model):
        makers = {output: node for node in scope.node for output in node.output}
        makers |= _dequantizing(scope.node, integers)
        adders = {name: n for n in scope.node if n.op_type == "Add" for name in n.input}
        layers = [
            node
            for node in scope.node
            if node.op_type == "MatMulBnb4"  # its matrix is stored flat
            or (
                _LAYER.fullmatch(node.op_type)
                and any(_origin(name, makers) in matrices for name in node.input)
            )
        ]
        names = [_name(node, makers, adders, model.producer_name == GENAI) for node in layers]
        for position, (node, name) in enumerate(zip(layers, names)):
            key = node.name or node.output[0]
            if node.op_type.endswith("Attention") or node.output[0].endswith(PROJECTION):
                found[key] = _of_attention(node, next(filter(None, names[position + 1 :]), ""))
            elif name and model.producer_name == GENAI:
                found[key] = _of_genai(node, name, scope.node)
            elif name:
                found[key] = (Module(name),)
    return found


def _dequantizing(nodes: Sequence[onnx.NodeProto], codes: set[str]) -> dict[str, onnx.NodeProto]:
    """Stand an Identity of the stored integers in for the arithmetic that makes them real."""
    origins = {name: name for name in codes}
    for node in nodes:
        is_arithmetic = node.op_type in ("Add", "Mul")
        operands = node.input if is_arithmetic else node.input[:1]
        read = [origins[name] for name in operands if name in origins]
        if read and (is_arithmetic or node.op_type in (*_CARRIERS, "Div", "Sub")):
            origins[node.output[0]] = read[0]
    made = origins.keys() - codes
    return {name: onnx.helper.make_node("Identity", [origins[name]], [name]) for name in made}


def _name(
    node: onnx.NodeProto,
    makers: Mapping[str, onnx.NodeProto],
    adders: Mapping[str, onnx.NodeProto],
    only_by_scope: bool,
) -> str:
    for entry in node.metadata_props:
        if entry.key == _SCOPES_OF_DYNAMO and (name := _innermost(entry.value)):
            return name
    scope = _SCOPE.fullmatch(node.name)
    scoped = _dotted(scope[1]) if scope else ""
    # A parameter's name is more exact than a scope, which skips modules that are never called.
    # But equal parameters are stored once, under the name of the first.
    operands = [*node.input, *(adders[node.output[0]].input if node.output[0] in adders else ())]
    for operand in () if only_by_scope else operands:
        parameter = _PARAMETER.fullmatch(_origin(operand, makers))
        if parameter and (not scoped or _may_be(parameter[1], scoped)):
            return parameter[1]
    return scoped


def _origin(name: str, makers: Mapping[str, onnx.NodeProto]) -> str:
    """The tensor that this one is a rearranged or converted form of."""
    for _ in _CARRIERS:  # a bound, for a damaged model may have a cycle
        if name in makers and makers[name].op_type in _CARRIERS:
            name = makers[name].input[0]
    return name


def _innermost(listed: str) -> str:
    """The list ends with the operation, after the modules that it lies in."""
    try:
        return str(ast.literal_eval(listed)[-2])
    except (ValueError, SyntaxError, TypeError, LookupError):
        return ""


def _dotted(scope: str) -> str:
    """``layer1/layer1.0/conv`` is ``layer1.0.conv``: a numbered child repeats its parent."""
    parts = scope.split("/")
    pairs = itertools.pairwise([*parts, ""])
    return ".".join(a for a, b in pairs if not re.fullmatch(rf"{re.escape(a)}\.\d+", b))


def _may_be(name: str, scoped: str) -> bool:
    """Whether a scope is this name with some of its parts left out."""
    parts = iter(name.split("."))
    return _last(name) == _last(scoped) and all(part in parts for part in scoped.split("."))


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _joined(parent: str, children: Sequence[str], shares: Sequence[int]) -> tuple[Module, ...]:
    shares = shares if len(shares) == len(children) else [1] * len(children)
    ends = [0, *itertools.accumulate(shares)]
    return tuple(
        Module(f"{parent}.{child}", start, stop, ends[-1])
        for child, start, stop in zip(children, ends, ends[1:])
    )


def _of_attention(node: onnx.NodeProto, following: str) -> tuple[Module, ...]:
    """The optimizer gives the node a new name, but its output keeps the old scope."""
    scope = node.output[0].rpartition("/")[0]
    parent = _dotted(scope[1:]) if scope.startswith("/") else node.name or node.output[0]
    sizes = [size for a in node.attribute if a.name == "qkv_hidden_sizes" for size in a.ints]
    return _joined(parent, _PROJECTIONS.get(_last(following), ("query", "key", "value")), sizes)


def _of_genai(
    node: onnx.NodeProto, name: str, nodes: Sequence[onnx.NodeProto]
) -> tuple[Module, ...]:
    """The builder has one scheme of names for all models, which is nearly Llama's."""
    parent, _, child = (name := name.replace(".attn.", ".self_attn.")).rpartition(".")
    if child == "gate_up_proj":
        return _joined(parent, ("gate_proj", "up_proj"), ())
    if child == "qkv_proj":
        beside = node.name.partition("qkv_proj")[0]
        for other in nodes:
            if other.op_type.endswith("Attention") and other.name.startswith(beside):
                counts = {attribute.name: attribute.i for attribute in other.attribute}
                heads = counts.get("num_heads", 1)
                shared = counts.get("kv_num_heads", heads)
                return _joined(parent, _PROJECTIONS["o_proj"], (heads, shared, shared))
    return (Module(name),)
