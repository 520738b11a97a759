"""The training step as a model of its own, which any ONNX runtime can run.

The manual's page of stored formats describes the saved form. A change to it needs a new
`VERSION`, and a fixture.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnxcustom.exceptions import CheckpointError
from onnxcustom.graph.export import to_model
from onnxcustom.graph.simplify import simplify
from onnxcustom.training.engine import Engine
from onnxcustom.training.rows import WEIGHT, Arrays, Rows, input_key, target_key
from onnxcustom.training.run import Run
from onnxcustom.training.settings import Settings
from onnxcustom.training.step import Step

FORMAT, VERSION = "onnxcustom training step", 1
_MANIFEST, _MODEL, _STATE = "manifest.json", "step.onnx", "state.bin"
_UNREADABLE = (
    OSError, ValueError, TypeError, OverflowError, RecursionError, SyntaxError, DecodeError,
)  # fmt: skip
_ALIGNMENT = 8
"""Bytes. A JavaScript typed array must start at a multiple of its element's size."""


@dataclass(frozen=True, eq=False, repr=False)
class TrainingStep:
    """One whole step: forward pass, loss, gradient, schedule and update.

    An estimator's ``training_step`` makes one, and its ``load_state`` takes one back.

    Attributes
    ----------
    model : ModelProto
        Its inputs are the state, the model's own, and "target". Its outputs are
        ``<state name>_next`` and "loss". It takes batches of any size.
    state : dict of ndarray
        The weights under the model's own names, and what the optimizer keeps.
    classes : dict of list
        For each input that takes class numbers, the label that each number stands for.
    frozen_digest : str
        Identifies the model's tensors that are not in the state.

    Examples
    --------
    >>> import numpy as np, onnxruntime
    >>> from onnxcustom import MLP, OnnxRegressor
    >>> X, y = np.array([[0.0], [1.0], [2.0]]), np.array([[1.0], [3.0], [5.0]])
    >>> learner = OnnxRegressor(MLP(()), optimizer="sgd", learning_rate=0.2, random_state=0)
    >>> step = learner.training_step(X, y)
    >>> session = onnxruntime.InferenceSession(step.model.SerializeToString())
    >>> outputs = [f"{name}_next" for name in step.state]
    >>> for _ in range(100):
    ...     results = session.run(outputs, step.state | {"X": X, "target": y})
    ...     step.state.update(zip(step.state, results))
    >>> learner.load_state(step, X, y).predict([[3.0]]).round(2)
    array([[7.]])
    """

    model: onnx.ModelProto
    state: Arrays
    classes: dict[str, list[Any]]
    frozen_digest: str

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write ``step.onnx``, ``state.bin`` and ``manifest.json``. The folder is made if new."""
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "inputs": [_described(x) for x in self.model.graph.input if x.name not in self.state],
            "classes": self.classes,
            "state": _entries(self.state),
            "frozen_digest": self.frozen_digest,
        }
        path = Path(folder).expanduser()
        path.mkdir(parents=True, exist_ok=True)
        (path / _MANIFEST).unlink(missing_ok=True)  # so that a half-written folder does not load
        (path / _MODEL).write_bytes(self.model.SerializeToString())
        (path / _STATE).write_bytes(_packed(self.state))
        (path / _MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> TrainingStep:
        """Read a folder that `save` wrote, and whose ``state.bin`` may have been replaced since."""
        path = Path(folder).expanduser()
        try:
            manifest = json.loads((path / _MANIFEST).read_bytes())
            if (manifest["format"], manifest["version"]) != (FORMAT, VERSION):
                raise ValueError(
                    f"it is version {manifest['version']} of {manifest['format']!r}, and this "
                    f"release reads version {VERSION} of {FORMAT!r}"
                )
            model = onnx.load_from_string((path / _MODEL).read_bytes())
            state = _unpacked((path / _STATE).read_bytes(), manifest["state"])
            return cls(model, state, manifest["classes"], manifest["frozen_digest"])
        except KeyError as error:
            raise CheckpointError(f"{path / _MANIFEST} lacks the key {error}.") from error
        except _UNREADABLE as error:
            raise CheckpointError(f"cannot load a training step from {path}: {error}.") from error

    def __repr__(self) -> str:
        inputs = [x.name for x in self.model.graph.input if x.name not in self.state]
        return f"<TrainingStep on {inputs}, with {len(self.state)} tensors of state>"


def _described(value: onnx.ValueInfoProto) -> dict[str, Any]:
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    shape = [dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim]
    return {
        "name": value.name,
        "dtype": "string" if dtype.kind == "O" else dtype.name,
        "shape": shape,
    }


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _entries(state: Arrays) -> list[dict[str, Any]]:
    """What the manifest says of each tensor, and where `_packed` puts it."""
    entries, offset = [], 0
    for name, array in state.items():
        entries.append(
            {"name": name, "output": f"{name}_next", "dtype": array.dtype.name}
            | {"shape": list(array.shape), "offset": offset, "bytes": array.nbytes}
        )
        offset += _padded(array.nbytes)
    return entries


def _packed(state: Arrays) -> bytes:
    parts = (array.astype(array.dtype.newbyteorder("<")).tobytes() for array in state.values())
    return b"".join(part.ljust(_padded(len(part)), b"\0") for part in parts)


def _unpacked(data: bytes, entries: list[dict[str, Any]]) -> Arrays:
    if len(data) != (size := sum(_padded(entry["bytes"]) for entry in entries)):
        raise ValueError(f"{_STATE} has {len(data)} bytes, and the manifest describes {size}")
    state = {}
    for entry in entries:
        dtype, shape = np.dtype(entry["dtype"]), entry["shape"]
        stored = np.frombuffer(data, dtype.newbyteorder("<"), math.prod(shape), entry["offset"])
        state[entry["name"]] = stored.astype(dtype).reshape(shape)
    if _entries(state) != entries:
        raise ValueError("the manifest's shapes, sizes and offsets do not agree")
    return state


def portable_step(run: Run, settings: Settings, rows: Rows, classes: Any = None) -> TrainingStep:
    """`classes` is the estimator's ``classes_``, if it has any."""
    step = _step(run, settings, rows)
    inputs = dict(step.state)
    for key, value in step.data.items():
        if (name := _input_name(key)) in inputs:
            raise ValueError(f"the step would have two inputs called {name!r}. Rename the model's.")
        inputs[name] = value
    names = [*(f"{name}_next" for name in step.next), "loss"]
    outputs = dict(zip(names, simplify([*step.next.values(), step.metrics["loss"]])))
    known = run.prepared_for(step).state
    state = {name: known[name].copy() for name in step.state}
    labels = _labels(classes, rows)
    return TrainingStep(to_model(inputs, outputs), state, labels, _frozen_digest(run, step))


def with_state(given: Any, run: Run, settings: Settings, rows: Rows, classes: Any) -> Run:
    """The run with the state of a `TrainingStep` or its folder, once that is seen to fit."""
    if isinstance(given, str | os.PathLike):
        given = TrainingStep.load(given)
    if not isinstance(given, TrainingStep):
        raise ValueError(
            f"expected a TrainingStep or its folder, not {type(given).__name__}. Put new arrays "
            "into the step that they came from with step.state.update(arrays)."
        )
    step = _step(run, settings, rows)
    run, state = run.prepared_for(step), {k: np.array(a) for k, a in given.state.items()}
    if given.classes != (labels := _labels(classes, rows)):
        raise CheckpointError(f"the step has the classes {given.classes}, the learner {labels}.")
    _check_state(state, {name: run.state[name] for name in step.state})
    if given.frozen_digest != _frozen_digest(run, step):
        raise CheckpointError(
            "the step was made from a model whose untrained tensors differ from this one's. Use "
            "the same model, and for a recipe the same random_state."
        )
    return replace(run, state=run.state | state)


def _check_state(state: Arrays, expected: Arrays) -> None:
    if state.keys() != expected.keys():
        raise CheckpointError(
            f"the state lacks {sorted(expected.keys() - state.keys())} and has "
            f"{sorted(state.keys() - expected.keys())} to spare. Give the learner the model, "
            "optimizer, average and trainable weights that the step was made with."
        )
    for name, array in state.items():
        if (array.dtype, array.shape) != ((own := expected[name]).dtype, own.shape):
            raise CheckpointError(
                f"{name!r} is {array.dtype}{list(array.shape)} in the state, and "
                f"{own.dtype}{list(own.shape)} in the learner."
            )
        if not np.isfinite(array).all():
            raise CheckpointError(
                f"{name!r} is not finite: training has diverged. Lower learning_rate, scale the "
                "features, or set clip_norm."
            )


def _step(run: Run, settings: Settings, rows: Rows) -> Step:
    if settings.accumulate > 1:
        raise ValueError("training_step cannot be combined with accumulate: it is one batch.")
    by_epoch = {
        "average": settings.average is not None and settings.average.start_epoch is not None,
        "learning_rate": bool(settings.schedule.start()),
    }
    if names := [name for name, acts in by_epoch.items() if acts]:
        raise ValueError(
            f"training_step cannot be combined with this {names[0]}, which acts between epochs. "
            "Use one that goes by steps, such as EMA or CosineDecay."
        )
    return Engine().step(replace(run, fields=dict(rows.fields)), settings, rows, packed=False)


def _input_name(key: str) -> str:
    if key.startswith(input_key("")) or key == WEIGHT:
        return key.removeprefix(input_key(""))
    return "target" + key.removeprefix(target_key())


def _labels(classes: Any, rows: Rows) -> dict[str, list[Any]]:
    if classes is None:
        return {}
    labels = {}
    for output, array in (classes if isinstance(classes, Mapping) else {"": classes}).items():
        key = target_key(output if target_key(output) in rows.fields else "")
        labels[_input_name(key)] = array.tolist()
    return labels


def _frozen_digest(run: Run, step: Step) -> str:
    digest = hashlib.sha256()
    for name, array in sorted({**run.source.arrays, **run.raw}.items()):
        if name not in step.state and array.dtype != object:
            digest.update(name.encode() + array.tobytes())
    return digest.hexdigest()
