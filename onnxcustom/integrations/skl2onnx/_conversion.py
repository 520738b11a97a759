"""Converting an estimator with skl2onnx, and checking the result against it."""

from __future__ import annotations

from itertools import product
from typing import Any

import onnx
from sklearn.base import is_classifier

from onnxcustom.bundle.config import Config
from onnxcustom.data.frames import column_names
from onnxcustom.estimators.conversion.splicing import tensor_type
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.integrations.skl2onnx._comparison import difference
from onnxcustom.integrations.skl2onnx._corrections import corrections
from onnxcustom.integrations.skl2onnx._parts import steps_of
from onnxcustom.integrations.skl2onnx._signature import Input, signatures, takes_columns
from onnxcustom.messages import brief
from onnxcustom.runtime import Device, Session

_REFUSALS = (
    AssertionError, AttributeError, LookupError, NameError, RuntimeError, TypeError, ValueError,
)  # fmt: skip
"""What skl2onnx raises for an estimator that it cannot convert."""


def closest(estimator: Any, sample: Any) -> tuple[onnx.ModelProto, str | None]:
    """The first conversion that is faithful; or else the first that runs, and how it differs."""
    flawed, errors = [], []
    # A classifier's default output, a ZipMap, only takes float32.
    zipmaps = (True, False) if is_classifier(estimator) else (True,)
    for zipmap, inputs in product(zipmaps, signatures(estimator, sample)):
        try:
            model = _convert(estimator, inputs, sample, zipmap)
            session = Session(model.SerializeToString(), Device())
        except UnsupportedModelError as error:
            errors += [error] * zipmap
            continue
        if (found := difference(estimator, model, session, sample)) is None:
            return model, None
        flawed.append((model, found))
    if not flawed:
        raise errors[-1]
    return flawed[0]


def _convert(estimator: Any, inputs: list[Input], sample: Any, zipmap: bool) -> onnx.ModelProto:
    try:
        import skl2onnx  # slow to import
    except ImportError as error:
        raise ImportError(
            f"from_sklearn needs skl2onnx, which cannot be imported ({brief(str(error), 200)}). "
            "Install a version of it that supports this scikit-learn, or scikit-learn 1.9."
        ) from error

    name = f"ONNX({type(estimator).__name__})"
    try:
        types = [(str(x.name), tensor_type(x.dtype, [None, *x.row])) for x in inputs]
        model: onnx.ModelProto = skl2onnx.convert_sklearn(
            estimator, name, types, **corrections(estimator, zipmap=zipmap)
        )
    except _REFUSALS as error:
        steps = ", ".join(type(step).__name__ for step in steps_of(estimator))
        raise UnsupportedModelError(
            f"skl2onnx cannot convert {brief(steps, 200)}: {type(error).__name__}: "
            f"{brief(str(error), 400)}"
        ) from error
    names = getattr(estimator, "feature_names_in_", None)
    if takes_columns(estimator, sample):
        is_named = column_names(sample) is not None
        by_input = {x.name: own.name for x, own in zip(model.graph.input, inputs) if is_named}
        Config.input_columns.write_metadata(model, by_input)
    elif names is not None:
        Config.columns.write_metadata(model, names.tolist())
    return model
