"""What a new head reads, and how it pools that, where the user has not said."""

from __future__ import annotations

import re

from onnxcustom.analysis.last_layer import last_layer
from onnxcustom.analysis.logits import find_scores
from onnxcustom.analysis.outputs import float_tensors
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.frontend.tracing import Graph
from onnxcustom.graph.builder import Node, Value
from onnxcustom.graph.rewriting import dependents

_FEATURES = re.compile(r"emb|feat|hidden|latent|pool|vector|encod|repr", re.IGNORECASE)
"""In the name of an output that is meant to be built on, even if a dense layer gives it."""
_OF_TOKENS, _OF_ROWS = ("last_hidden_state", "token_embeddings"), ("sentence_embedding",)
_POOLINGS = {"cls": "first", "mean": "mean", "lasttoken": "last"}
_CLASS_TOKEN = ("deit", "dinov2", "dinov2_with_registers", "dinov3_vit", "vit")
"""The kinds of model whose first token stands for the whole picture."""


def is_called_features(name: str) -> bool:
    return _FEATURES.search(name) is not None


def ends_in_scores(graph: Graph) -> bool:
    """Tell whether a model ends in one dense layer that was made for other classes or targets."""
    outputs = [name for name in float_tensors(graph) if not is_called_features(name)]
    layers = {name: layer for name in outputs if (layer := last_layer(graph, name))}
    return len({*layers.values()}) == 1 and all(
        _gives_scores(layer, graph.tensors[name]) for name, layer in layers.items()
    )


def _gives_scores(layer: Node, output: Value) -> bool:
    """Tell scores from features: those have passed a hidden activation, or are still an image."""
    after = dependents([find_scores(output).logits], layer.outputs)
    is_image = "Conv" in layer.op_type and any(n != 1 for n in (output.type.shape or ())[2:])
    rows = {n for x in (layer.input, output) for n in (x.type.shape or ())[:1]}
    if sum(isinstance(n, int) for n in rows) > 1:  # the layer reads all positions as one list
        return False
    return not is_image and not any(x.made_by("Relu", "Tanh") for x in after)


def usual_features(graph: Graph, *, is_by_row: bool) -> str | None:
    """Pick among the several outputs of an encoder, by the names that transformers gives them."""
    outputs, usual = float_tensors(graph), (*_OF_ROWS * is_by_row, *_OF_TOKENS)
    return next((name for name in usual if name in outputs and len(outputs) > 1), None)


def usual_pooling(bundle: Bundle) -> str:
    """Read how a model's tokens are meant to be pooled from its configuration."""
    config = bundle.config
    if stated := [name for mode, name in _POOLINGS.items() if mode in (config.pooling or ())]:
        return stated[0]
    if any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.architectures):
        return "last"
    return "first" if config.model_type in _CLASS_TOKEN else "mean"
