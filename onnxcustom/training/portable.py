"""The training step as a model of its own, which any ONNX runtime can run.

The manual's page of stored formats describes the saved form. A change to it needs a new
`VERSION`, and a fixture.
"""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnxcustom.atomic import not_ours, writing_folder
from onnxcustom.data.rows import Arrays
from onnxcustom.exceptions import CheckpointError

FORMAT, VERSION = "onnxcustom training step", 1
_MANIFEST, _MODEL, _STATE = "manifest.json", "step.onnx", "state.bin"
_NOT_OF_X = ("target", "sample_weight")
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
        """Write ``step.onnx``, ``state.bin`` and ``manifest.json``. The folder is made if new.

        If it raises, a step that was saved there before is still whole. Files of those names
        that are not from a step of this model are kept, with a ``FileExistsError``.
        """
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "inputs": [_described(x) for x in self.model.graph.input if x.name not in self.state],
            "classes": self.classes,
            "state": _entries(self.state),
            "frozen_digest": self.frozen_digest,
        }
        path = Path(folder).expanduser()
        found = [path / name for name in (_MANIFEST, _MODEL, _STATE) if (path / name).is_file()]
        if found and not _is_earlier(path / _MANIFEST, manifest):
            raise not_ours(found[0], "not from a training step of this model")
        with writing_folder(path, key=_MANIFEST) as draft:
            (draft / _MODEL).write_bytes(self.model.SerializeToString())
            (draft / _STATE).write_bytes(_packed(self.state))
            (draft / _MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")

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


def _is_earlier(path: Path, manifest: dict[str, Any]) -> bool:
    """Tell whether a file is the manifest of a step that takes the same X."""

    def takes(described: dict[str, Any]) -> list[tuple[str, Any]]:
        inputs = (x for x in described["inputs"] if not x["name"].startswith(_NOT_OF_X))
        return [(x["name"], x["shape"]) for x in inputs]

    try:
        earlier = json.loads(path.read_bytes())
        return bool(earlier["format"] == FORMAT and takes(earlier) == takes(manifest))
    except (KeyError, AttributeError, *_UNREADABLE):
        return False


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
