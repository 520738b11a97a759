"""The classes that ``keep_classes`` gave to a model's last layer, restored from an adapter."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.classes import configured_labels, named_classes
from onnxcustom.messages import few
from onnxcustom.models.add_classes import add_classes
from onnxcustom.models.last_layer import find_output_layer
from onnxcustom.models.recipe import LastLayer, Problem


def restore_classes(
    bundle: Bundle, saved: Mapping[str, Any], tensors: Mapping[str, np.ndarray], problem: Problem
) -> Bundle:
    """Widen the last layer as it was when these `tensors` were saved, unless a `Head` has."""
    labels = saved["labels"]
    if problem.restore_classes is not None:
        return problem.restore_classes(bundle, labels)
    if bundle.widened:
        if labels and bundle.classes is not None and bundle.classes.tolist() != labels:
            raise ValueError(
                f"LoRA: the adapter has the classes {few(labels)}, but the Head inside it has "
                f"{few(bundle.classes)}. Put the Head outside: Head(LoRA(...), keep_classes=True)."
            )
        return bundle
    axes = find_output_layer(bundle.structure(), bundle, None).axes
    if (name := next((name for name in axes if name in tensors), None)) is None:
        return bundle
    if not labels:
        last = LastLayer(tensors[name].shape[axes[name]], "multilabel")
        return add_classes(bundle, replace(problem, last_layer=lambda rank: last), None, None)
    count, last = max(bundle.arrays[name].shape[axes[name]], 2), LastLayer(0, "", np.array(labels))
    is_named = named_classes(bundle) is not None or configured_labels(bundle, count) is not None
    given = None if is_named or labels[:count] == list(range(count)) else labels[:count]
    return add_classes(bundle, replace(problem, last_layer=lambda rank: last), None, given)
