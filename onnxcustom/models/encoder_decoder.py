"""An encoder and a decoder as one graph to train, and its weights back in the graphs that serve.

The joint graph is the bundle's first, so recipes and the engine see one model. It is never written.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxcustom.adapters import to_onnx
from onnxcustom.adapters.branches import with_branches
from onnxcustom.bundle import sharing, storage, variants
from onnxcustom.bundle.bundle import Bundle, factors
from onnxcustom.bundle.protos import drop_unneeded, list_inputs, list_names, remove, rename
from onnxcustom.bundle.validation import opset_of
from onnxcustom.configurable import is_learner
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.copies import rounded_back
from onnxcustom.frontend.defaults import cache_name, is_cache
from onnxcustom.frontend.merged import unmerged
from onnxcustom.frontend.tracing import declared_inputs
from onnxcustom.graph.types import Type
from onnxcustom.messages import few
from onnxcustom.models.recipe import Problem, Recipe

TOKENS, LOGITS = "decoder_input_ids", "logits"
CONTEXT = "context/"
"""Before the name of a decoder's input, the tensor of the joint graph that it is given."""
_ENCODER = "encoder."
_LEAST_WEIGHT = 8
"""Elements. Graphs may differ in smaller tensors, which are their constants."""


@dataclass(repr=False, eq=False)
class Joined(Recipe):
    """The innermost recipe of an encoder-decoder."""

    model: Any

    def build(self, problem: Problem) -> Bundle:
        if problem.is_under_head:
            raise ValueError("an encoder-decoder keeps its vocabulary. Pass it without Head.")
        if is_learner(self.model) and (bundle := Bundle.load(self.model)).graphs:
            return bundle
        if not isinstance(self.model, str | os.PathLike):
            raise ValueError(
                "OnnxSeq2Seq needs a model: the folder of an exported encoder and decoder."
            )
        return join(map(unmerged, variants.load_files(self.model)))


def join(graphs: Iterable[Bundle]) -> Bundle:
    """Make one bundle of an encoder's and its decoders' flat graphs."""
    bundle = sharing.join(sorted(graphs, key=_rank))  # a weight is named after its first copy
    bundle = _with_encoder_named(bundle)
    encoder, (first, *_) = _encoder_of(bundle), list_decoders(bundle)
    model, arrays = _joint_graph(bundle, encoder, first)
    joint = replace(
        bundle,
        skeleton=model.SerializeToString(),
        arrays={**bundle.arrays, **arrays},
        path=posixpath.join(posixpath.dirname(first), "encoder_and_decoder.onnx"),
        data_path="",
        graphs=bundle.files,
    )
    _check_copies(joint, arrays.keys())
    return joint


def list_decoders(bundle: Bundle) -> list[str]:
    """Name the decoder that reads the first tokens, and any other that reads each later one."""
    paths = [path for path in bundle.aliases if not variants.is_encoder(path)]
    later = [path for path in paths if _needs_past(bundle.structure(path))]
    if not (first := [path for path in paths if path not in later]):
        raise UnsupportedModelError(
            f"{few(later)} can only go on from a cache. Put decoder_model.onnx or "
            "decoder_model_merged.onnx beside it."
        )
    return first[:1] + later[:1]


def _encoder_of(bundle: Bundle) -> str:
    return next(path for path in bundle.files if variants.is_encoder(path))


def _rank(bundle: Bundle) -> int:
    return 1 if variants.is_encoder(bundle.path) else 2 * _needs_past(bundle.structure())


def _used_inputs(model: onnx.ModelProto) -> dict[str, Type]:
    read = {name for node in model.graph.node for name in list_inputs(node)}
    return {name: known for name, known in declared_inputs(model).items() if name in read}


def _needs_past(model: onnx.ModelProto) -> bool:
    """Tell whether a decoder reads the encoder's keys as an earlier run of a decoder gave them."""
    return any(re.search(r"^past.*\.encoder\.", name) for name in _used_inputs(model))


def _with_encoder_named(bundle: Bundle) -> Bundle:
    """Start the name of each array that only the encoder has with "encoder."."""
    encoder, holders = _encoder_of(bundle), {}
    for path in bundle.files:
        holders[path] = {
            k: bundle.find_array(k, path) for k in storage.holders(bundle.structure(path))
        }
    shared = {key for key, _ in holders[bundle.path].values()}
    names = {
        key: _ENCODER + name.removeprefix(_ENCODER)
        for name, (key, _) in holders[encoder].items()
        if key not in shared
    }
    aliases = {
        path: {k: (names.get(key, key), is_turned) for k, (key, is_turned) in found.items()}
        for path, found in holders.items()
    }
    arrays = {names.get(key, key): array for key, array in bundle.arrays.items()}
    return replace(bundle, arrays=arrays, aliases=aliases)


def _joint_graph(
    bundle: Bundle, encoder: str, decoder: str
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """Build the graph from X and the decoder's tokens to the logits. Also return its arrays."""
    front, model = bundle.structure(encoder), bundle.structure(decoder)
    if opset_of(front) != opset_of(model):
        raise UnsupportedModelError(
            f"{encoder} and {decoder} differ in opset. Export them together."
        )
    if LOGITS not in (info.name for info in model.graph.output):
        raise UnsupportedModelError(f"{decoder} has no output {LOGITS!r}. Export it with its head.")
    given, wanted = list(declared_inputs(front)), _used_inputs(model)
    arrays = _give_common_names(front, bundle, encoder, "encoder/", given)
    for node in front.graph.node:
        if not node.name.startswith("/encoder/"):
            node.name = f"/encoder/{node.name.removeprefix('encoder/').removeprefix('/')}"
    own = {
        name: f"past_key_values.{name}" for name, known in wanted.items() if is_cache(name, known)
    }
    own |= {"input_ids": TOKENS}
    sources = {cache_name(x.name.removeprefix("encoder/")): x.name for x in front.graph.output}
    sources |= {"encoder_hidden_states": front.graph.output[0].name}
    sources |= {f"encoder_{name}": name for name in given if name == "attention_mask"}
    links = {name: sources[key] for name in wanted if (key := cache_name(name)) in sources}
    if others := wanted.keys() - {*own, *links}:
        raise UnsupportedModelError(
            f"{decoder} takes {few(sorted(others))}, which neither the tokens nor {encoder} give."
        )
    graph = model.graph
    remove(graph.input, lambda info: info.name not in own)
    remove(graph.output, lambda info: info.name != LOGITS)
    rename(graph, own | {name: CONTEXT + name for name in links})
    arrays |= _give_common_names(model, bundle, decoder, "", ())
    for info in graph.input:  # the two may call their lengths alike
        for dim in (dim for dim in info.type.tensor_type.shape.dim[1:] if dim.dim_param):
            dim.dim_param = f"decoder {dim.dim_param}"
    stored = {*storage.holders(front)}
    remove(graph.initializer, lambda tensor: tensor.name in stored)
    remove(graph.node, lambda node: node.op_type == "Constant" and node.output[0] in stored)
    joints = [helper.make_node("Identity", [x], [CONTEXT + name]) for name, x in links.items()]
    front.graph.node.extend([*joints, *graph.node])
    front.graph.initializer.extend(graph.initializer)
    front.graph.input.extend(graph.input)
    del front.graph.output[:], front.graph.value_info[:], front.metadata_props[:]
    front.graph.output.append(
        helper.make_tensor_value_info(LOGITS, graph.output[0].type.tensor_type.elem_type, None)
    )
    domains = {entry.domain for entry in front.opset_import}
    front.opset_import.extend(x for x in model.opset_import if x.domain not in domains)
    front.functions.extend(model.functions)
    drop_unneeded(front, [LOGITS])
    return front, {name: arrays[name] for name in storage.holders(front)}


def _give_common_names(
    model: onnx.ModelProto, bundle: Bundle, path: str, prefix: str, kept: Iterable[str]
) -> dict[str, np.ndarray]:
    """Name a graph's stored tensors as their arrays are, and put a prefix before all else."""
    graph, holders = model.graph, storage.holders(model)
    found = {name: bundle.find_array(name, path) for name in holders}
    outermost = {x.name for x in graph.initializer} | {
        y for node in graph.node for y in node.output
    }
    names = {name: prefix + name for name in list_names(graph).difference(kept)}
    names |= {
        name: key for name, (key, is_turned) in found.items() if name in outermost and not is_turned
    }
    keys = {id(holder): found[name][0] for name, holder in holders.items()}
    rename(graph, names)
    arrays = {name: bundle.arrays[keys[id(x)]] for name, x in storage.holders(model).items()}
    for name, (key, is_turned) in found.items():
        if is_turned:  # such as an output layer that is tied to the embedding
            remove(graph.initializer, lambda tensor, name=names[name]: tensor.name == name)
            remove(graph.node, lambda node, name=names[name]: name in node.output)
            graph.node.insert(0, helper.make_node("Transpose", [key], [names[name]], perm=[1, 0]))
    return arrays


def _check_copies(bundle: Bundle, trained: Iterable[str]) -> None:
    """Raise if a graph has a weight that the joint one lacks, and that would thus stay as it is."""
    known = {*trained}
    widths = {len(bundle.arrays[name]) for name in known if bundle.arrays[name].ndim == 1}
    for path, aliases in bundle.aliases.items():
        for name, (key, _) in aliases.items():
            array = bundle.arrays[key]
            is_vector = array.ndim == 1 and array.dtype.kind == "f" and len(array) in widths
            is_weight = sharing.is_distinctive(array) or is_vector
            if key not in known and array.size >= _LEAST_WEIGHT and is_weight:
                raise UnsupportedModelError(
                    f"{variants.file_of(path)} has the weight {name!r}, which the other files "
                    "lack, so it could not get what they learn. Export them all in one go, or "
                    "move that file away."
                )


def make_served(
    bundle: Bundle,
    weights: Mapping[str, np.ndarray],
    paths: Iterable[str],
    adapters: str = "auto",
    external: Mapping[str, dict[str, np.ndarray]] | None = None,
) -> dict[str, onnx.ModelProto]:
    """Make these of a bundle's graphs with the learned weights, and the adapters that they have.

    `external` has, for each path, that of `Bundle.to_onnx`.
    """
    if adapters not in ("auto", "merged"):
        raise ValueError(f"an encoder-decoder takes adapters='auto' or 'merged', not {adapters!r}.")
    branches = [name for name in bundle.adapted if name not in bundle.mergeable]
    if adapters == "merged" and branches:
        to_onnx(bundle, weights, adapters)  # which says why not
    check_served(bundle, weights)
    weights, models = rounded_back(bundle, weights), {}
    for path in paths:
        names = {key: name for name, (key, _) in bundle.aliases[path].items()}
        adapted, parts, arrays = {}, {}, dict[str, np.ndarray]()
        for name in branches:
            matrix, first = bundle.place_of(name)
            if matrix in names:
                adapted[name], parts[name] = bundle.adapted[name], (names[matrix], first)
                arrays |= {k: weights.get(k, bundle.arrays[k]) for k in factors(name)}
        own = external[path] if external else None
        if adapted:
            alone = Bundle.load(bundle.to_onnx(weights, path=path))
            alone = replace(alone, arrays={**alone.arrays, **arrays}, adapted=adapted, parts=parts)
            models[path] = with_branches(alone, adapted).to_onnx({}, external=own)
        else:
            models[path] = bundle.to_onnx(weights, path=path, external=own)
    return models


def check_served(bundle: Bundle, trained: Iterable[str] = ()) -> None:
    """Raise if a trained tensor or an adapter has no place in the graphs that serve."""
    served = {key for aliases in bundle.aliases.values() for key, _ in aliases.values()}
    matrices = {bundle.place_of(name)[0] for name in bundle.adapted}
    own = {*trained, *matrices} - {key for name in bundle.adapted for key in factors(name)}
    if lost := own - served:
        raise UnsupportedModelError(
            f"{few(sorted(lost))} would be trained apart from the tied embedding and output layer, "
            "or are no part of the files that serve. Leave them out of the targets, or freeze them."
        )


def join_again(bundle: Bundle, weights: Mapping[str, np.ndarray]) -> Bundle:
    """Return the bundle that its export would be loaded as."""
    return join(
        replace(
            Bundle.load(model),
            path=path,
            data_path=bundle.graphs[path][1],
            companions=bundle.companions,
        )
        for path, model in make_served(bundle, weights, bundle.graphs).items()
    )
