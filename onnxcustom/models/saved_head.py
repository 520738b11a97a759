"""The record of how a new head was made, by which it travels with an adapter."""

from __future__ import annotations

import json
import posixpath
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcustom.frontend.half_floats import narrowed
from onnxcustom.frontend.source import Source
from onnxcustom.messages import brief
from onnxcustom.models.recipe import LastLayer

WEIGHTS = ("head.weight", "head.bias")


def recorded(source: Source, settings: Mapping[str, Any], features: str, last: LastLayer) -> Source:
    """A source that has just got a head, with the record of it, and any weights left for it."""
    labels = None if last.labels is None else last.labels.tolist()
    record: dict[str, Any] = {
        "settings": dict(settings),
        "features": features,
        "names": list(WEIGHTS),
    }
    record |= {"width": last.width, "link": last.link, "labels": labels}
    saved, source = (
        source.head,
        replace(source, head=record, companions=_relabelled(source, labels)),
    )
    return restored(source, saved) if "weights" in saved else source


def last_layer_of(record: Mapping[str, Any]) -> LastLayer:
    labels = record["labels"]
    return LastLayer(record["width"], record["link"], None if labels is None else np.array(labels))


def restored(source: Source, saved: Mapping[str, Any]) -> Source:
    """The source with the saved weights in its head, if that is the same head."""
    if (difference := _difference(source, saved)) is None:
        weights = {k: narrowed(w, source.arrays[k].dtype) for k, w in saved["weights"].items()}
        head = {**source.head, "is_restored": True}
        return replace(source, arrays={**source.arrays, **weights}, head=head)
    what, theirs, ours = difference
    warnings.warn(
        f"The adapter's head has the {what} {brief(repr(theirs), 200)}, and this one "
        f"{brief(repr(ours), 200)}, so it starts from new weights. To go on with the saved head, "
        "leave out Head.",
        stacklevel=2,
    )
    return source


def _difference(source: Source, saved: Mapping[str, Any]) -> tuple[str, Any, Any] | None:
    old, new = saved["settings"], source.head["settings"]
    pairs = [(name, old[name], new[name]) for name in ("pooling", "mask")]
    pairs += [(name, saved[name], source.head[name]) for name in ("labels", "link")]
    pairs += [("shape", w.shape, source.arrays[k].shape) for k, w in saved["weights"].items()]
    if old != new:  # the same settings find the same features, which another file may rename
        pairs.append(("features", saved["features"], source.head["features"]))
    return next((pair for pair in pairs if pair[1] != pair[2]), None)


def _relabelled(source: Source, labels: list[Any] | None) -> dict[str, bytes]:
    """The companions, where a configuration that named the old classes names the new ones."""
    companions = dict(source.companions)
    for name in {"config.json", posixpath.join(posixpath.dirname(source.path), "config.json")}:
        try:
            config = json.loads(companions.get(name, b"{}"))
        except ValueError:  # nothing else will read its labels either
            continue
        if "id2label" in config:
            config["id2label"] = {i: str(label) for i, label in enumerate(labels or ())}
            config["label2id"] = {label: i for i, label in config["id2label"].items()}
            if not labels:
                del config["id2label"], config["label2id"]
            companions[name] = json.dumps(config, indent=2).encode()
    return companions
