"""Writing on from a prompt, token by token, with the model as it would be exported."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx

from onnxcustom.bundle import storage
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.compiler.pipeline import Stage, Target, run_passes
from onnxcustom.compiler.program import Program
from onnxcustom.data.rows import Arrays
from onnxcustom.frontend.decoding import simplify_attention
from onnxcustom.frontend.defaults import is_cache
from onnxcustom.frontend.tracing import declared_inputs, trace
from onnxcustom.graph import Value
from onnxcustom.graph.types import Type
from onnxcustom.processors.text.reader import TextProcessor
from onnxcustom.runtime import Session, available_threads

_LARGE = 1 << 20
"""Bytes. Larger tensors are lent to the session, so that a model over 2 GB can be run."""


class Generator:
    """Runs a decoder on one prompt at a time. With a cache, each step reads only the last token."""

    def __init__(self, model: onnx.ModelProto, logits: str, head_size: int, target: Target) -> None:
        simplify_attention(model)
        self._types, self._logits, self._head_size = declared_inputs(model), logits, head_size
        outputs = {_layer_of(x.name): x.name for x in model.graph.output}
        pasts = [name for name, known in self._types.items() if is_cache(name, known)]
        self._presents = {past: outputs.get(_layer_of(past), "") for past in pasts}
        if logits not in outputs.values():
            model.graph.output.add(name=logits)
        self._run = (_as_exported if target.device.is_host else _compiled)(model, target)

    def tokens(
        self,
        prompt: Sequence[int],
        choose: Callable[[np.ndarray], int],
        reader: TextProcessor,
        constants: Arrays,
    ) -> Iterator[int]:
        """Yield each next token, without end. `choose` picks it by its logits."""
        ids, seen = list(prompt), 0
        cache = {name: self._empty(name) for name in self._presents}
        while True:
            outputs = self._run(constants | self._feeds(ids, seen, reader) | cache)
            ids.append(choose(outputs[self._logits][0, len(ids) - seen - 1]))
            if self._presents and all(self._presents.values()) and reader.width is None:
                cache, seen = {k: outputs[name] for k, name in self._presents.items()}, len(ids) - 1
            yield ids[-1]

    def _feeds(self, ids: list[int], seen: int, reader: TextProcessor) -> Arrays:
        """Make the inputs for the tokens after those that the cache has `seen`."""
        total = reader.width or len(ids)
        feeds = {
            reader.ids: [np.pad(ids, (0, total - len(ids)))[seen:]],
            reader.mask: [np.arange(total) < len(ids)],
            reader.segments: [np.zeros(total - seen)],
            "position_ids": [np.arange(seen, total)],
        }
        arrays = {k: np.array(feeds[k], t.dtype) for k, t in self._types.items() if k in feeds}
        if flag := self._types.get("use_cache_branch"):
            arrays["use_cache_branch"] = np.full([1] * len(flag.shape or ()), seen > 0, flag.dtype)
        return arrays

    def _empty(self, name: str) -> np.ndarray:
        """Make a cache of one row and no tokens."""
        *leading, length, last = self._types[name].shape or ()
        dims = [size if isinstance(size, int) else 1 for size in leading]
        dims.append(length if isinstance(length, int) else 0)  # a convolution's state is fixed
        return np.zeros(
            (*dims, last if isinstance(last, int) else self._head_size), self._types[name].dtype
        )


def _layer_of(name: str) -> str:
    """Return what ``past_key_values.3.key`` and ``present.3.key`` have in common."""
    return re.sub(r"^(past|present)(_key_values)?", "cache", name)


def _as_exported(model: onnx.ModelProto, target: Target) -> Callable[[Arrays], Arrays]:
    """Load the model as it is, which keeps the runtime's fused kernels for a cache."""
    external, threads = _lent(model), target.n_threads or available_threads()
    return Session(model.SerializeToString(), target.device, threads, external).run


def _compiled(model: onnx.ModelProto, target: Target) -> Callable[[Arrays], Arrays]:
    """Compile the model as ``predict`` does, whose passes go round a GPU's faulty kernels."""
    # Sizes that a file names alike may differ here, as those of the mask and the last token do.
    inputs = {
        name: Value(Type.from_proto(known.to_proto(), symbols={}))
        for name, known in declared_inputs(model).items()
    }
    function = trace(Bundle.load(model), inputs).opened({})
    return Program(run_passes(Stage.FORWARD, function, target), target)


def _lent(model: onnx.ModelProto) -> Arrays:
    """Take the data out of the large tensors, and return it as arrays."""
    arrays = {}
    for tensor in model.graph.initializer:
        is_plain = tensor.data_type <= onnx.TensorProto.UINT64  # NumPy has no narrower types
        if is_plain and len(tensor.raw_data) > _LARGE:
            arrays[tensor.name] = storage.read(tensor.name, tensor, None)
            storage.clear(tensor)
            tensor.data_location = tensor.EXTERNAL
            tensor.external_data.add(key="location", value="memory")
    return arrays


def sample(logits: np.ndarray, temperature: float, rng: np.random.RandomState) -> int:
    """Draw a token by the softmax of the logits over the temperature; at 0, the likeliest."""
    if np.isnan(logits).any():
        raise ValueError("the model's logits are NaN.")
    noise = temperature * rng.gumbel(size=len(logits)) if temperature else 0
    return int(np.argmax(logits + noise))
