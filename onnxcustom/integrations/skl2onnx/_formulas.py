"""What scikit-learn's transformers compute, for the cases that skl2onnx gets wrong or refuses.

Each formula takes the fitted transformer and its inputs, which are matrices side by side. It gives
None where skl2onnx's own converter is right.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxcustom.data.frames import is_missing
from onnxcustom.graph import Value, constant, op
from onnxcustom.graph.tensors import cast, mask
from onnxcustom.processors.frame_columns import MISSING

Formula = Callable[[Any, Sequence[Value]], Value | None]


def _joined(parts: Sequence[Value]) -> Value:
    return parts[0] if len(parts) == 1 else op.Concat(*parts, axis=1)


def _floats(inputs: Sequence[Value]) -> Value:
    dtype = np.float64 if any(x.dtype == np.float64 for x in inputs) else np.float32
    return _joined([cast(x, dtype) for x in inputs])


def _divided(x: Value, norm: Value) -> Value:
    return x / (norm + mask(op.Equal(norm, 0), x))


def _normalizer(step: Any, inputs: Sequence[Value]) -> Value | None:
    """ONNX's max norm is the largest element, not the largest magnitude."""
    x = _floats(inputs)
    return _divided(x, op.ReduceMax(abs(x), [1])) if step.norm == "max" else None


def _max_abs_scaler(step: Any, inputs: Sequence[Value]) -> Value | None:
    """skl2onnx ignores ``clip``."""
    return op.Clip(_floats(inputs) / step.scale_, -1, 1) if step.clip else None


def _bins(step: Any, inputs: Sequence[Value]) -> Value:
    """skl2onnx refuses the default encoding, and rounds x to float32, at times across an edge."""
    x, inner = _floats(inputs), [edges[1:-1] for edges in step.bin_edges_]
    if step.encode == "ordinal":
        edges = np.array(
            [
                np.pad(own, (0, max(step.n_bins_) - len(own)), constant_values=np.inf)
                for own in inner
            ]
        )
        return op.ReduceSum(cast(op.Unsqueeze(x, [2]) >= edges, np.float32), [2], keepdims=0)
    lows = np.concatenate([[-np.inf, *own] for own in inner])
    highs = np.concatenate([[*own, np.inf] for own in inner])
    spread = op.Gather(x, np.repeat(np.arange(len(inner)), step.n_bins_), axis=1)
    return cast(op.And(spread >= lows, spread < highs), np.float32)


def _tf_idf(step: Any, inputs: Sequence[Value]) -> Value | None:
    """For ``sublinear_tf``, skl2onnx takes log(1 + n) in place of 1 + log(n)."""
    if not step.sublinear_tf:
        return None
    counts = _floats(inputs)
    x = op.Log(counts + mask(op.Equal(counts, 0), counts)) + mask(counts > 0, counts)
    x = x * step.idf_ if step.use_idf else x
    if step.norm is None:
        return x
    return _divided(
        x, op.ReduceL1(x, [1]) if step.norm == "l1" else op.Sqrt(op.ReduceSum(x * x, [1]))
    )


def _is(x: Value, value: Any) -> Value:
    """Where x has a value, which may be a missing one."""
    if x.dtype == object:
        return op.Equal(x, _words([value]))
    return op.IsNaN(x) if is_missing(value) else op.Equal(x, value)


def _words(values: Any) -> Value:
    return constant(np.array([MISSING if is_missing(v) else str(v) for v in values], object))


def _imputer(step: Any, inputs: Sequence[Value]) -> Value | None:
    """skl2onnx knows no missing words and no indicators, and keeps columns that had no value."""
    are_words = inputs[0].dtype == object
    kept = np.flatnonzero([not is_missing(fill) for fill in step.statistics_])
    is_whole = len(kept) == len(step.statistics_)
    is_plain = isinstance(step.missing_values, str if are_words else float)
    if is_plain and is_whole and not step.add_indicator:
        return None
    if any((x.dtype == object) != are_words for x in inputs) or (are_words and step.add_indicator):
        raise TypeError("one SimpleImputer cannot give both words and numbers")
    x = _joined(inputs) if are_words else _floats(inputs)
    holes = _is(x, step.missing_values)
    fills = _words(step.statistics_) if are_words else np.nan_to_num(step.statistics_.astype(float))
    filled = op.Where(holes, fills, x)
    parts = [filled if is_whole else op.Gather(filled, kept, axis=1)]
    if step.add_indicator and len(step.indicator_.features_):
        parts.append(op.Gather(mask(holes, x), step.indicator_.features_.astype(np.int64), axis=1))
    return _joined(parts)


def _one_hot(step: Any, inputs: Sequence[Value]) -> Value | None:
    """skl2onnx cuts numbers to integers, and misplaces missing and infrequent categories."""
    rare = getattr(step, "infrequent_categories_", [None] * len(step.categories_))
    is_plain = all(x.dtype.kind in "iO" for x in inputs) and all(own is None for own in rare)
    if is_plain and not any(is_missing(c) for own in step.categories_ for c in own):
        return None
    columns = [op.Gather(x, [i], axis=1) for x in inputs for i in range(int(x.shape[1]))]  # type: ignore[arg-type]
    dropped = [None] * len(columns) if step.drop_idx_ is None else step.drop_idx_
    parts = zip(columns, step.categories_, rare, dropped, strict=True)
    return _joined([_encoded(*part, step.handle_unknown) for part in parts])


def _encoded(x: Value, categories: Any, rare: Any, dropped: int | None, unknown: str) -> Value:
    """One column, one-hot. Infrequent categories share the last place."""
    grouped = set() if rare is None else set(map(str, rare))
    is_rare = np.array([str(category) in grouped for category in categories])
    last = int((~is_rare).sum())
    places = np.where(is_rare, last, np.cumsum(~is_rare) - 1)
    kept = np.delete(np.arange(places.max() + 1), [] if dropped is None else places[dropped])
    if unknown != "error":  # or else the lookup fails, as the encoder does
        places = np.append(places, last if grouped and unknown != "ignore" else -1)
    if x.dtype == object:
        hits = op.Equal(x, _words(categories))
    else:
        x = x if x.type.is_float else cast(x, np.float64)
        numbers = np.array([np.nan if is_missing(c) else c for c in categories], float)
        hits = op.Or(op.Equal(x, numbers), op.And(op.IsNaN(x), np.isnan(numbers)))
    misses = np.arange(len(categories), 0, -1, dtype=np.int32)
    found = len(categories) - op.ReduceMax(cast(hits, np.int32) * misses, [1])
    return cast(op.Equal(op.Gather(places.astype(np.int64), found), kept), np.float32)


FORMULAS: dict[str, Formula] = {
    "SklearnKBinsDiscretizer": _bins,
    "SklearnMaxAbsScaler": _max_abs_scaler,
    "SklearnNormalizer": _normalizer,
    "SklearnOneHotEncoder": _one_hot,
    "SklearnSimpleImputer": _imputer,
    "SklearnTfidfTransformer": _tf_idf,
}
"""By skl2onnx's name for the operator."""
