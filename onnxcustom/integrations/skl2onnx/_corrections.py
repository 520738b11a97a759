"""The arguments that make ``skl2onnx.convert_sklearn`` faithful where by default it is not."""

from __future__ import annotations

import sys
from copy import copy
from typing import Any

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import (
    KBinsDiscretizer,
    MaxAbsScaler,
    Normalizer,
    OneHotEncoder,
    OrdinalEncoder,
    TargetEncoder,
)
from sklearn.svm import LinearSVC

from onnxcustom.data.rows import BATCH
from onnxcustom.estimators.conversion.splicing import dtype_of, splice, tensor_type
from onnxcustom.graph import Value, placeholder
from onnxcustom.integrations.skl2onnx._formulas import FORMULAS
from onnxcustom.integrations.skl2onnx._parts import parts_of, steps_of
from onnxcustom.processors.frame_columns import MISSING

_CORRECTED = (
    KBinsDiscretizer, LinearDiscriminantAnalysis, MaxAbsScaler, Normalizer, OneHotEncoder,
    OneVsRestClassifier, OrdinalEncoder, SimpleImputer, TargetEncoder, TfidfTransformer,
    TfidfVectorizer,
)  # fmt: skip
"""Those that may have a formula or a stand-in."""
_WORDS = r"[\p{L}\p{N}_]{2,}"
"""scikit-learn's default ``token_pattern`` for the runtime, whose ``\\w`` is only ASCII."""


def corrections(estimator: Any, *, zipmap: bool) -> dict[str, Any]:
    options = {id(part): own for part in parts_of(estimator) if (own := _options(part))}
    if not zipmap:
        for part in (estimator, steps_of(estimator)[-1]):
            options[id(part)] = options.get(id(part), {}) | {"zipmap": False}
    return {
        "options": options or None,
        "custom_shape_calculators": dict.fromkeys(_CORRECTED, _shape),
        "custom_conversion_functions": dict.fromkeys(_CORRECTED, _convert),
    }


def _options(part: Any) -> dict[str, Any]:
    if isinstance(part, CountVectorizer):
        # The runtime's default locale, en_US.UTF-8, is absent from most containers.
        options = {"locale": "C.UTF-8" if sys.platform == "linux" else None}
        if part.analyzer == "word" and part.token_pattern:
            is_default = part.token_pattern == CountVectorizer().token_pattern
            options["tokenexp"] = _WORDS if is_default else part.token_pattern.removeprefix("(?u)")
        return options
    if isinstance(part, OneVsRestClassifier) and not hasattr(part, "predict_proba"):
        # Scores would be divided by their sum, which may be negative.
        return {} if getattr(part, "multilabel_", False) else {"raw_scores": True}
    # In a Pipeline, one that has no options is given a "zipmap" that it then refuses.
    return {"nocl": False} if isinstance(part, LinearSVC) else {}


def _stand_in(part: Any) -> Any:
    """An estimator that computes the same, and that skl2onnx converts faithfully."""
    if isinstance(part, LinearDiscriminantAnalysis) and len(part.classes_) == 2:
        return _logistic(part)  # it would get softmax([-z, z]) in place of sigmoid(z)
    if isinstance(part, OneVsRestClassifier) and _options(part):
        twin = copy(part)  # a LinearSVC would give two raw scores where one is expected
        twin.estimators_ = [
            _logistic(e) if isinstance(e, LinearSVC) else e for e in part.estimators_
        ]
        return twin
    if isinstance(part, OrdinalEncoder | TargetEncoder):
        twin = copy(part)  # None would be spelled "None"
        twin.categories_ = [
            np.array([MISSING if c is None else c for c in own], own.dtype)
            for own in part.categories_
        ]
        return twin
    return part


def _logistic(linear: Any) -> LogisticRegression:
    twin = LogisticRegression()
    twin.classes_, twin.coef_, twin.intercept_ = linear.classes_, linear.coef_, linear.intercept_
    return twin


def _formula(operator: Any) -> tuple[list[Value], Value | None]:
    formula = FORMULAS.get(operator.type)
    if formula is None:
        return [], None
    inputs = [placeholder(dtype_of(x), [BATCH, *x.type.shape[1:]]) for x in operator.inputs]
    return inputs, formula(operator.raw_operator, inputs)


def _shape(operator: Any) -> None:
    _, result = _formula(operator)
    if result is None:
        operator.infer_types()
    else:
        operator.outputs[0].set_type(tensor_type(result.dtype, result.shape))


def _convert(scope: Any, operator: Any, container: Any) -> None:
    from skl2onnx.common._registration import get_converter

    inputs, result = _formula(operator)
    if result is None:
        part = operator.raw_operator
        operator.raw_operator = twin = _stand_in(part)
        if twin is not part and (options := _options(part)):
            container.add_options(id(twin), options)
        get_converter(operator.type)(scope, operator, container)
    else:
        splice(inputs, [result], scope, operator, container)
