"""Writing what training has changed into a model's configuration, where its servers read it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.classifiers import class_labels
from onnxcustom.data.classes import configured_labels
from onnxcustom.frontend.tracing import declared_inputs
from onnxcustom.models.saved_head import WEIGHTS

SINGLE_LABEL, MULTILABEL = "single_label_classification", "multi_label_classification"
REGRESSION = "regression"
_JOBS = {  # by input: how transformers calls a model that labels rows, and one that labels items
    "input_ids": ("ForSequenceClassification", "ForTokenClassification"),
    "pixel_values": ("ForImageClassification", "ForSemanticSegmentation"),
    "input_values": ("ForAudioClassification", "ForAudioFrameClassification"),
}
_ITS_JOB = re.compile(r"(For[A-Z]\w*|(LMHead)?Model\w*)$")


def is_served(bundle: Bundle, tensor: str) -> bool:
    """Tell whether a trained tensor is the one that the configuration speaks of."""
    outputs = [info.name for info in bundle.structure().graph.output]
    is_inner = tensor not in outputs or ("logits" in outputs and tensor != "logits")
    return WEIGHTS[1] in bundle.arrays or not is_inner


def describe_scores(
    bundle: Bundle, problem: str, classes: Sequence[Any], *, per_item: bool = False
) -> Bundle:
    """Write the labels, the kind of problem and, under a new head, the architecture."""
    has_head = bool(bundle.head)
    bundle = _with_labels(bundle, np.asarray(classes), problem, has_head)
    config, inputs = bundle.config, declared_inputs(bundle.structure())
    architectures = config.get("architectures") or ()
    job = next((jobs[per_item] for name, jobs in _JOBS.items() if name in inputs), None)
    if has_head and job and not all(job in name for name in architectures):
        architectures = tuple(_ITS_JOB.sub("", name) + job for name in architectures)
        bundle = bundle.with_config(architectures=architectures)
    is_told = config.states("problem_type") or (architectures and problem != SINGLE_LABEL)
    if is_told and not per_item and config.get("problem_type") != problem:
        bundle = bundle.with_config(problem_type=problem)
    return bundle


def _with_labels(bundle: Bundle, classes: np.ndarray, problem: str, has_head: bool) -> Bundle:
    config, count = bundle.config, len(classes)
    old, named = config.get("labels") or [], configured_labels(bundle, count)
    is_numbered = classes.dtype.kind in "iu" and classes.tolist() == list(range(count))
    is_same = named is not None and named.tolist() == classes.tolist()
    # One score may stand for two classes, and y may have the numbers of columns that have names.
    if not has_head and (is_numbered or is_same or len(old) not in (0, count)):
        return bundle
    labels = [f"LABEL_{x}" if is_numbered and problem != SINGLE_LABEL else str(x) for x in classes]
    if config.states("labels") or config.get("model_type") or config.states("timm_transform"):
        return bundle.with_config(labels=labels)
    is_in_graph = class_labels(bundle.structure(), bundle.arrays) is not None
    is_implied = is_numbered or (not has_head and (classes[:-1] <= classes[1:]).all())
    return bundle if is_in_graph or is_implied else bundle.with_config(names=labels)


def describe_length(bundle: Bundle, max_length: Any) -> Bundle:
    """Write where texts are cut, in each place that some server reads."""
    config = bundle.config
    kept = config.get("max_length")
    if (length := int(max_length) if isinstance(max_length, int | np.integer) else kept) is None:
        return bundle
    if bundle.companion("tokenizer.json") is None:
        return bundle.with_config(max_length=length) if kept else bundle
    others = filter(config.states, ("max_sentence_tokens", "truncation", "last_max_length"))
    bundle = bundle.with_config(max_length=None) if kept else bundle
    return bundle.with_config(**dict.fromkeys(("max_tokens", *others), length))
