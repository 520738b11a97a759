"""Low-rank adaptation."""

from __future__ import annotations

import math
import os
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from onnxcustom.adapters import peft
from onnxcustom.adapters.adapter import Adapter, attach
from onnxcustom.adapters.finding import find_adapters
from onnxcustom.adapters.loading import load_adapter
from onnxcustom.adapters.tying import untie
from onnxcustom.analysis.padding import find_padding
from onnxcustom.analysis.weights import Patterns, find_weights
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.loading import ModelLike
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.copies import with_copies
from onnxcustom.frontend.tracing import trace
from onnxcustom.graph.builder import uncollected
from onnxcustom.messages import hint
from onnxcustom.models import head, saved_head
from onnxcustom.models.recipe import Built, Problem, Recipe, bundle_of
from onnxcustom.models.saved_classes import restore_classes


@dataclass(repr=False, eq=False)
class LoRA(Recipe):
    """A frozen model, with a trainable update of low rank added to some of its matrices.

    A matrix ``w`` stands for ``w + alpha / rank * w.lora_left @ w.lora_right``. The update starts
    at zero. ``to_onnx()`` adds it to a float ``w``, which gives the original graph, at the original
    speed. A quantized ``w`` keeps its bytes, and the update is a small float branch beside it.
    A `Head`, inside or outside this recipe, is trained in full.

    Parameters
    ----------
    model : ModelProto, bytes, path, fitted learner or recipe
        The pretrained model. It is never changed.
    rank : int, default=8
        The inner size of each update.
    alpha : float, default=16
        Scales each update, by ``alpha / rank``.
    targets : str or list of str, optional
        The matrices to adapt. An entry is the end of a module's name, such as ``"query"`` or
        ``"q_proj"``, as in PEFT; or the name of a weight or of a node that uses it; or a glob
        pattern for any of these. The query, key and value of a fused matrix are three modules. By
        default all dense layers are adapted, or if there is none, the convolutions. An output layer
        that is tied to the embedding is adapted alone by its module's name, as ``"lm_head"``.
    adapter : path, optional
        A folder from ``save_adapter`` or from PEFT, on the disk or as ``hf://owner/name``, to
        start from. It sets the matrices, ranks and scales; `rank` and `alpha` are then only for
        further matrices that `targets` names. A head or added classes come back with it.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from onnxcustom import LoRA, OnnxClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> digits = OnnxClassifier(random_state=0).fit(X, y).to_onnx()
    >>> tuned = OnnxClassifier(LoRA(digits, rank=2, targets="layer0.*"))
    >>> {name: w.shape for name, w in tuned.fit(16 - X, y).weights_.items()}
    {'layer0.weight.lora_left': (64, 2), 'layer0.weight.lora_right': (2, 100)}
    """

    model: Recipe | ModelLike
    rank: int = 8
    alpha: float = 16
    targets: Patterns = None
    adapter: str | os.PathLike[str] | None = None

    def build(self, problem: Problem) -> Bundle:
        rank, alpha = self.rank, self.alpha
        if not isinstance(rank, Integral) or isinstance(rank, bool) or rank < 1:
            raise ValueError(f"LoRA: rank must be a positive integer, not {rank!r}.")
        if not isinstance(alpha, Real) or not 0 < float(alpha) < math.inf:
            raise ValueError(f"LoRA: alpha must be a positive number, not {alpha!r}.")
        saved = None if self.adapter is None else peft.read(self.adapter)
        bundle = bundle_of(self.model, problem)
        if saved and saved.kept_classes:
            bundle = restore_classes(bundle, saved.kept_classes, saved.tensors, problem)
        new = head.WEIGHTS if bundle.head else bundle.widened
        frozen = bundle.frozen or tuple(name for name in bundle.arrays if name not in new)
        bundle, scale = replace(bundle, frozen=frozen), float(alpha) / int(rank)
        bundle = self._untied(bundle, saved)
        is_open = saved is None or self.targets
        chosen = self._targets(_vacant(bundle, self._names), problem) if is_open else []
        if saved is not None:
            bundle = load_adapter(bundle, saved)
            loaded = {bundle.place_of(name)[0] for name in bundle.adapted}
            chosen = [a for a in chosen if _is_vacant(a, bundle, loaded)]
        rows = _padding(bundle) if any(a.matrix.kind == "embedding" for a in chosen) else {}
        firsts = {a: a.initialize(int(rank), problem.rng, rows.get(a.matrix.name)) for a in chosen}
        bundle = attach(bundle, {adapter: (pair, scale) for adapter, pair in firsts.items()})
        return _with_head(bundle, saved.head, problem) if saved and saved.head else bundle

    def _untied(self, bundle: Bundle, saved: peft.SavedAdapter | None) -> Bundle:
        """Part a tied output layer from its embedding, if it is to have an adapter of its own."""
        loaded = list(saved.updates) if saved else []
        bundle = untie(bundle, loaded) if loaded else bundle
        return untie(bundle, self._names, loaded) if self._names else bundle

    @property
    def _names(self) -> list[str]:
        targets = [self.targets] if isinstance(self.targets, str) else self.targets or ()
        return [target for target in targets if isinstance(target, str)]

    def _targets(self, vacant: Sequence[Adapter], problem: Problem) -> list[Adapter]:
        if self.targets is None:
            dense = [a for a in vacant if a.matrix.kind == "dense"]
            dense = dense or [a for a in vacant if a.matrix.kind == "convolution"]
            chosen = {
                *_by_parts([a for a in dense if problem.adapts_output or not a.matrix.is_last])
            }
        else:
            patterns = [self.targets] if isinstance(self.targets, str) else self.targets
            chosen = {adapter for pattern in patterns for adapter in _matching(vacant, pattern)}
        if not chosen:
            names = [adapter.name for adapter in vacant]
            raise UnsupportedModelError(
                "LoRA has no matrix of a dense layer to adapt."
                + (f" Choose with targets= from {names[:8]}." if names else "")
            )
        return [adapter for adapter in vacant if adapter in chosen]


@uncollected()
def _padding(bundle: Bundle) -> dict[str, int]:
    """Find the padding row of each table, quantized ones too."""
    graph = with_copies(trace(bundle), replace(bundle, frozen=()))
    return find_padding(graph.stored, graph.outputs.values(), bundle)


@uncollected()
def _vacant(bundle: Bundle, targets: Container[str]) -> list[Adapter]:
    """List the adapters of frozen parameters, where an inner recipe has not put one already.

    A matrix whose exact name is among the `targets` counts as a parameter.
    """
    graph = trace(bundle)
    weights = find_weights(graph, graph.outputs.values(), bundle.structure().producer_name)
    allowed = {name for name, w in weights.items() if w.is_parameter or name in targets}
    allowed = {name for name in bundle.frozen if name in allowed or bundle.is_quantized(name)}
    taken = {bundle.place_of(name)[0] for name in bundle.adapted}
    return [
        adapter
        for adapter in find_adapters(bundle, graph)
        if adapter.matrix.name in allowed and _is_vacant(adapter, bundle, taken)
    ]


def _is_vacant(adapter: Adapter, bundle: Bundle, taken: Container[str]) -> bool:
    """Tell whether an adapter's place is free. `taken` matrices have one, whole or in part."""
    is_new = bundle.adapted.keys().isdisjoint([adapter.name, adapter.matrix.name])
    return is_new and (adapter.columns is not None or adapter.matrix.name not in taken)


def _with_head(bundle: Bundle, saved: Mapping[str, Any], problem: Problem) -> Bundle:
    """Give a saved head to the `Head` inside or outside, or else make that head again."""
    if bundle.head and not problem.is_under_head:
        return saved_head.restore_head(bundle, saved)
    bundle = replace(bundle, head=saved)
    if problem.is_under_head:
        return bundle
    problem = replace(problem, last_layer=lambda rank: saved_head.last_layer_of(saved))
    return head.Head(Built(bundle), **saved["settings"]).build(problem)


def _by_parts(adapters: Sequence[Adapter]) -> list[Adapter]:
    """Leave out the whole of a fused matrix whose parts are there, as they were in PyTorch."""
    fused = {a.matrix.name for a in adapters if a.columns is not None}
    return [a for a in adapters if a.columns is not None or a.matrix.name not in fused]


def _matching(adapters: Sequence[Adapter], target: str) -> list[Adapter]:
    if not isinstance(target, str):
        raise ValueError(f"LoRA: a target is a name or a pattern, not {target!r}.")
    if found := [a for a in adapters if a.matches(target)]:
        return _by_parts(found)
    words = [a.module.rpartition(".")[2] for a in adapters]
    known = [name for a in adapters for name in (a.name, *a.matrix.nodes, a.module)]
    advice = hint(target, list(filter(None, dict.fromkeys([*words, *known]))))
    raise ValueError(f"LoRA: no matrix matches the target {target!r}. {advice}")
