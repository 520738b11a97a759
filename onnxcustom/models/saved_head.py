"""The record of how a new head was made, by which it travels with an adapter."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.half_floats import round_to_stored
from onnxcustom.messages import brief
from onnxcustom.models.recipe import LastLayer

WEIGHTS = ("head.weight", "head.bias")


def record_head(
    bundle: Bundle, settings: Mapping[str, Any], features: str, last: LastLayer
) -> Bundle:
    """Note in a bundle how its new head was made, and put in any weights saved for that."""
    labels = None if last.labels is None else last.labels.tolist()
    record = dict[str, Any](settings=dict(settings), features=features, names=list(WEIGHTS))
    record |= {"width": last.width, "link": last.link, "labels": labels}
    saved, bundle = bundle.head, replace(bundle, head=record)
    return restore_head(bundle, saved) if "weights" in saved else bundle


def last_layer_of(record: Mapping[str, Any]) -> LastLayer:
    labels = record["labels"]
    return LastLayer(record["width"], record["link"], None if labels is None else np.array(labels))


def restore_head(bundle: Bundle, saved: Mapping[str, Any]) -> Bundle:
    """Put the saved weights into a bundle's head, if that is the same head."""
    if (difference := _find_difference(bundle, saved)) is None:
        weights = {
            k: round_to_stored(w, bundle.arrays[k].dtype) for k, w in saved["weights"].items()
        }
        head = {**bundle.head, "is_restored": True}
        return replace(bundle, arrays={**bundle.arrays, **weights}, head=head)
    what, theirs, ours = difference
    warnings.warn(
        f"The adapter's head has the {what} {brief(repr(theirs), 200)}, and this one "
        f"{brief(repr(ours), 200)}, so it starts from new weights. To go on with the saved head, "
        "leave out Head.",
        stacklevel=2,
    )
    return bundle


def _find_difference(bundle: Bundle, saved: Mapping[str, Any]) -> tuple[str, Any, Any] | None:
    old, new = saved["settings"], bundle.head["settings"]
    pairs = [(name, old[name], new[name]) for name in ("pooling", "mask")]
    pairs += [(name, saved[name], bundle.head[name]) for name in ("labels", "link")]
    pairs += [("shape", w.shape, bundle.arrays[k].shape) for k, w in saved["weights"].items()]
    if old != new:  # the same settings find the same features, which another file may rename
        pairs.append(("features", saved["features"], bundle.head["features"]))
    return next((pair for pair in pairs if pair[1] != pair[2]), None)
