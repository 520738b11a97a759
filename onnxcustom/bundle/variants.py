"""The files of an encoder-decoder: which belong together, and a merged decoder's two halves.

optimum writes a decoder for the first tokens, one for each later token, and a merged file whose
``If`` holds both. Here a merged file is two graphs, so that every graph is flat.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import helper

from onnxcustom.bundle import folders, hub, storage
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.duplicates import Duplicates
from onnxcustom.bundle.loading import locate
from onnxcustom.bundle.protos import drop_unneeded, rename
from onnxcustom.messages import few

FLAG = "use_cache_branch"
HALVES = {"#first": "else_branch", "#next": "then_branch"}
"""What the path of each half of a merged file ends in, and the branch that it is."""
_NAME = re.compile(
    r"(?P<kind>encoder|decoder)(_with_past)?(_model)?(_merged)?(?P<variant>([_.-].*)?)\.onnx", re.I
)


def load_files(given: str | os.PathLike[str]) -> Iterator[Bundle]:
    """Load each flat graph of the encoder-decoder in a folder, or of the one that a file is of."""
    earlier = Duplicates()
    for file in find_files(given):
        yield from _halves(Bundle.load(file, earlier=earlier))


def find_files(given: str | os.PathLike[str]) -> list[Path]:
    """Find an encoder-decoder's files on the disk, after downloading them from a hub."""
    if hub.is_address(given):
        address = hub.Address.parse(given)
        start = address.path
        folder = posixpath.dirname(start) if start.lower().endswith(".onnx") else start
        names = [k for k in address.list_files() if k.startswith(posixpath.join(folder, ""))]
        chosen = choose_files(names, start, str(given))
        return [locate(str(replace(address, path=name)))[0] for name in chosen]
    if not (path := Path(given).expanduser()).exists():
        raise FileNotFoundError(f"there is no folder '{path}'.")
    found = folders.list_models(path) if path.is_dir() else folders.list_models(path.parent, 1)
    return list(map(Path, choose_files(map(Path.as_posix, found), path.as_posix(), str(path))))


def choose_files(names: Iterable[str], given: str, shown: str) -> list[str]:
    """Choose the encoder and the decoders of one precision: a `given` file's, or the plain."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name in sorted(names):
        if parts := _NAME.fullmatch(posixpath.basename(name)):
            groups.setdefault((posixpath.dirname(name), parts["variant"]), []).append(name)
    whole = {key: files for key, files in groups.items() if len({*map(_kind_of, files)}) == 2}
    if given.lower().endswith(".onnx"):
        whole = {key: files for key, files in whole.items() if given in files}
    if not whole:
        raise ValueError(
            f"'{shown}' is no encoder with a decoder of the same precision, such as "
            "encoder_model.onnx and decoder_model.onnx. Give the folder that optimum or "
            "onnxruntime-genai's builder wrote."
        )
    plain = [files for (_, variant), files in whole.items() if not variant]
    if len(choices := plain or list(whole.values())) > 1:
        raise ValueError(
            f"'{shown}' has several models. Give the path of one's decoder: "
            f"{few([files[0] for files in choices])}."
        )
    return choices[0]


def list_other_files(folder: Path, own: Iterable[str]) -> list[str]:
    """List the encoders and decoders in a folder that are not among a model's `own` paths."""
    names = {path.relative_to(folder).as_posix() for path in folders.list_models(folder)}
    places = {"", "onnx", *map(posixpath.dirname, own := list(own))}
    found = (name for name in names.difference(own) if posixpath.dirname(name) in places)
    return sorted(name for name in found if _NAME.fullmatch(posixpath.basename(name)))


def is_encoder(path: str) -> bool:
    return _kind_of(file_of(path)) == "encoder"


def file_of(path: str) -> str:
    """Return the path of the file that a graph is, or is half of."""
    return next((path.removesuffix(end) for end in HALVES if path.endswith(end)), path)


def _kind_of(path: str) -> str:
    return posixpath.basename(path)[: len("encoder")].lower()


def _halves(bundle: Bundle) -> Iterator[Bundle]:
    if not any(map(_is_switch, bundle.structure().graph.node)):
        yield bundle
        return
    for end, branch in HALVES.items():
        model = bundle.structure()
        graph, outer = model.graph, {tensor.name for tensor in model.graph.initializer}
        for name, holder in storage.holders(model).items():
            if name not in outer:  # it may get another name
                storage.write(holder, bundle.arrays[name])
        position, switch = next(pair for pair in enumerate(graph.node) if _is_switch(pair[1]))
        body = next(attribute.g for attribute in switch.attribute if attribute.name == branch)
        rename(body, {x.name: y for x, y in zip(body.output, switch.output)})
        graph.initializer.extend(body.initializer)
        nodes = [*graph.node[:position], *body.node, *graph.node[position + 1 :]]
        count = len(graph.node)
        graph.node.extend(nodes)
        del graph.node[:count]
        drop_unneeded(model, [info.name for info in graph.output])
        arrays = {
            name: bundle.arrays[name] if name in outer else storage.read(name, holder, None)
            for name, holder in storage.holders(model).items()
        }
        yield replace(
            bundle, skeleton=model.SerializeToString(), arrays=arrays, path=bundle.path + end
        )


def as_files(models: Mapping[str, onnx.ModelProto]) -> dict[str, onnx.ModelProto]:
    """Put the halves of each merged file together again. The models may be changed."""
    paths = dict.fromkeys(map(file_of, models))
    return {
        path: models[path] if path in models else _merge(*(models[path + end] for end in HALVES))
        for path in paths
    }


def _merge(first: onnx.ModelProto, later: onnx.ModelProto) -> onnx.ModelProto:
    """Make the `first` half into the merged model. A tensor that both have alike is stored once."""
    graph, own = first.graph, {tensor.name: tensor for tensor in first.graph.initializer}
    added = [tensor for tensor in later.graph.initializer if own.get(tensor.name) != tensor]
    rename(later.graph, {x.name: f"{x.name}.with_past" for x in added if x.name in own})
    names, branches = [info.name for info in graph.output], {}
    for half, branch in zip((first.graph, later.graph), HALVES.values()):
        branches[branch] = body = helper.make_graph(half.node, branch, [], half.output)
        for info in body.output:  # sizes differ between the two
            info.type.tensor_type.ClearField("shape")
    del graph.node[:], graph.value_info[:]
    graph.node.append(helper.make_node("If", [FLAG], names, "use_cache", **branches))
    graph.initializer.extend(added)
    return first


def _is_switch(node: onnx.NodeProto) -> bool:
    return node.op_type == "If" and node.input[0] == FLAG
