"""Writing on from prompts, token by token, with the model as it would be exported."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import onnx

from onnxcustom.bundle import storage
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.protos import list_inputs, remove
from onnxcustom.compiler.pipeline import Stage, Target, run_passes
from onnxcustom.compiler.program import Program
from onnxcustom.data.rows import Arrays
from onnxcustom.frontend.decoding import simplify_attention
from onnxcustom.frontend.defaults import cache_name, is_cache
from onnxcustom.frontend.tracing import declared_inputs, trace
from onnxcustom.graph import Value
from onnxcustom.graph.types import Type
from onnxcustom.processors.text.reader import TextProcessor
from onnxcustom.runtime import Session, available_threads

MOST_ROWS, MOST_TOKENS = 16, 1024
"""Of a batch, and of the prompts that it reads at once. Each of those tokens has its logits."""
_SHARED_SCALES = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul")
"""Operators that round all the rows of a batch by one scale."""


@dataclass
class Draft:
    """One text as it is being written."""

    ids: list[int]
    """The prompt, to which each token is added."""
    choose: Callable[[list[int], np.ndarray], int | None]
    """Picks the next token from the ids so far and its logits; or None, to end the text."""
    limit: int
    """The most ids that it may have."""


class _Decoder:
    """One graph, loaded."""

    def __init__(self, model: onnx.ModelProto, lent: Arrays, logits: str, target: Target) -> None:
        simplify_attention(model)
        read = {name for node in model.graph.node for name in list_inputs(node)}
        remove(model.graph.input, lambda info: info.name not in read)
        if logits not in (info.name for info in model.graph.output):
            model.graph.output.add(name=logits)
        self.types = declared_inputs(model)
        read |= {info.name for info in model.graph.output}
        remove(model.graph.initializer, lambda tensor: tensor.name not in read)
        self.gives = {cache_name(info.name): info.name for info in model.graph.output}
        kinds = {node.op_type for scope in storage.scopes(model) for node in scope.node}
        is_fixed = any(
            len(t.shape or ()) > 1 and isinstance((t.shape or ())[0], int)
            for t in self.types.values()
        )
        self.takes_one_row = is_fixed or not kinds.isdisjoint(_SHARED_SCALES)
        self.run = (_as_exported if target.device.is_host else _compiled)(model, lent, target)


class Generator:
    """Runs a decoder on batches of prompts. With a cache, each step reads only the last tokens.

    Each of the `models` comes with the arrays of the initializers that it only declares.
    Of two, the first reads the prompts and the second each later token. No row is padded,
    since not every model hides that: a batch starts with its shortest prompt's tokens, and the
    longer ones are fed the rest of theirs while the others write.
    """

    def __init__(
        self,
        models: Sequence[tuple[onnx.ModelProto, Arrays]],
        logits: str,
        head_size: int,
        target: Target,
    ) -> None:
        self._decoders = [_Decoder(*model, logits, target) for model in models]
        self._logits, self._head_size = logits, head_size
        self.takes_one_row = any(decoder.takes_one_row for decoder in self._decoders)

    def write(
        self,
        drafts: Sequence[Draft],
        constants: Arrays,
        context: Arrays | None = None,
        reader: TextProcessor | None = None,
    ) -> None:
        """Finish the drafts. `context` has further inputs, with a row for each of them.

        The `reader` tells what the inputs of the tokens are called, if not as is usual.
        """
        for rows in self._batches(drafts, has_constants=bool(constants)):
            own = {name: array[rows] for name, array in (context or {}).items()}
            self._write([drafts[row] for row in rows], constants, own, reader)

    def _batches(self, drafts: Sequence[Draft], has_constants: bool) -> Iterator[list[int]]:
        """Group prompts of like length, so that none is fed for longer than it would write."""
        most = 1 if self.takes_one_row or has_constants else MOST_ROWS
        open_rows = (row for row, draft in enumerate(drafts) if len(draft.ids) < draft.limit)
        batch: list[int] = []
        for row in sorted(open_rows, key=lambda row: len(drafts[row].ids)):
            length, shortest = (len(drafts[i].ids) for i in (row, (batch or [row])[0]))
            is_full = len(batch) >= min(most, MOST_TOKENS // shortest)
            if batch and (is_full or length - shortest > (drafts[row].limit - length) / 2):
                yield batch
                batch = []
            batch.append(row)
        if batch:
            yield batch

    def _write(
        self, drafts: list[Draft], constants: Arrays, kept: Arrays, reader: TextProcessor | None
    ) -> None:
        """Finish one batch. `kept` has each open draft's context, and then its cache."""
        decoder, later = self._decoders[0], self._decoders[-1]
        length, seen = min(len(draft.ids) for draft in drafts), 0
        pasts = [k for k, known in later.types.items() if is_cache(k, known) or ".encoder." in k]
        growing = [name for name in pasts if ".encoder." not in name]  # the encoder's keys stay
        is_cached = all(cache_name(name) in later.gives for name in growing) and bool(growing)
        is_cached &= all(cache_name(name) in decoder.gives for name in pasts)
        is_cached &= reader is None or reader.width is None
        while drafts:
            tokens = np.array([draft.ids[:length] for draft in drafts])
            feeds = self._feeds(decoder, tokens, seen, reader) | constants | kept
            outputs = decoder.run({name: feeds[name] for name in decoder.types if name in feeds})
            logits = outputs[self._logits][:, length - seen - 1]
            if np.isnan(logits).any():
                raise ValueError("the model's logits are NaN.")
            if is_cached:
                kept |= {
                    k: outputs[decoder.gives[cache_name(k)]] for k in (growing if seen else pasts)
                }
                decoder, seen = later, length
            for draft, row in zip(drafts, logits):
                if len(draft.ids) == length and (token := draft.choose(draft.ids, row)) is not None:
                    draft.ids.append(token)
            length += 1
            is_open = [length <= len(draft.ids) and length < draft.limit for draft in drafts]
            drafts = [draft for draft, stays in zip(drafts, is_open) if stays]
            if drafts and not all(is_open):
                kept = {name: array[is_open] for name, array in kept.items()}

    def _feeds(
        self, decoder: _Decoder, tokens: np.ndarray, seen: int, reader: TextProcessor | None
    ) -> Arrays:
        """Make the inputs for the tokens after those that the cache has `seen`."""
        (rows, length), types = tokens.shape, decoder.types
        total = (reader and reader.width) or length
        by_row = {
            reader.ids if reader else "input_ids": np.pad(tokens, [(0, 0), (0, total - length)])[
                :, seen:
            ],
            reader and reader.mask: np.tile(np.arange(total) < length, (rows, 1)),
            reader and reader.segments: np.zeros((rows, total - seen)),
            "position_ids": np.tile(np.arange(seen, total), (rows, 1)),
            "cache_position": np.arange(seen, total),
        }
        feeds = {k: np.array(by_row[k], t.dtype) for k, t in types.items() if k in by_row}
        if flag := types.get("use_cache_branch"):
            feeds["use_cache_branch"] = np.full([1] * len(flag.shape or ()), seen > 0, flag.dtype)
        caches = (k for k, known in types.items() if not seen and is_cache(k, known))
        return feeds | {name: self._empty(types[name], rows) for name in caches}

    def _empty(self, known: Type, rows: int) -> np.ndarray:
        """Make a cache of no tokens."""
        *leading, length, last = known.shape or ()
        dims = [
            size if isinstance(size, int) else rows if axis == 0 else 1
            for axis, size in enumerate(leading)
        ]
        dims.append(length if isinstance(length, int) else 0)  # a convolution's state is fixed
        return np.zeros((*dims, last if isinstance(last, int) else self._head_size), known.dtype)


def _as_exported(
    model: onnx.ModelProto, lent: Arrays, target: Target
) -> Callable[[Arrays], Arrays]:
    """Load the model as it is, which keeps the runtime's fused kernels for a cache.

    That waits for its first run: detecting a language needs just one of two decoders.
    """
    external, threads = _take_out(model, lent), target.n_threads or available_threads()
    session = cache(partial(Session, model.SerializeToString(), target.device, threads, external))
    return lambda feeds: session().run(feeds)


def _compiled(model: onnx.ModelProto, lent: Arrays, target: Target) -> Callable[[Arrays], Arrays]:
    """Compile the model as ``predict`` does, whose passes go round a GPU's faulty kernels."""
    for tensor in filter(storage.is_external, model.graph.initializer):
        storage.write(tensor, lent[tensor.name])
    # Sizes that a file names alike may differ here, as those of the mask and the last token do.
    inputs = {
        name: Value(Type.from_proto(known.to_proto(), symbols={}))
        for name, known in declared_inputs(model).items()
    }
    function = trace(Bundle.load(model), inputs).opened({})
    return Program(run_passes(Stage.FORWARD, function, target), target)


def _take_out(model: onnx.ModelProto, lent: Arrays) -> Arrays:
    """Collect the large tensors, leaving no data in them, so that a model over 2 GB can be run."""
    arrays = {}
    for tensor in filter(storage.can_lend, model.graph.initializer):
        name = tensor.name
        arrays[name] = lent[name] if name in lent else storage.read(name, tensor, None)
        storage.lend(tensor)
    return arrays


def sample(logits: np.ndarray, temperature: float, rng: np.random.RandomState) -> int:
    """Draw a token by the softmax of the logits over the temperature; at 0, the likeliest."""
    noise = temperature * rng.gumbel(size=len(logits)) if temperature else 0
    return int(np.argmax(logits + noise))
