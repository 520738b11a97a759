"""The job of writing a text from frames: y as labels, the loss, greedy decoding and the score."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import softmax

from onnxcustom.analysis.logits import find_scores, from_probabilities
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.arrays import read_sample_weight
from onnxcustom.data.batches import Batches, InMemory
from onnxcustom.data.columns import Padded, Ragged
from onnxcustom.data.rows import Arrays, Rows, target_key
from onnxcustom.data.transcripts import read_transcripts
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph import Value, op
from onnxcustom.graph.tensors import assume, cast, size, swap_axes, vector
from onnxcustom.messages import brief, few
from onnxcustom.models.recipe import Problem
from onnxcustom.processors.lines import with_one_width
from onnxcustom.processors.reader import Reader
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Term
from onnxcustom.step.parameters import is_auto
from onnxcustom.step.reducer import Reducer
from onnxcustom.stored.pickling import NOT_STORED
from onnxcustom.tasks.base import Predictor, Task
from onnxcustom.tasks.ctc import vocabulary
from onnxcustom.tasks.ctc.alphabet import BLANK, Alphabet, find_case, normalize, recase
from onnxcustom.tasks.ctc.frames import IRREGULAR, Frames, Probe
from onnxcustom.tasks.ctc.loss import PADDING, ctc_loss
from onnxcustom.tasks.ctc.model import build_model, has_classes_last, is_paddle
from onnxcustom.tasks.error_rate import character_accuracy

TEXT = "text"
_COLUMNS, _FRAMES = "columns", target_key("frames")
_SURE = 0.9
"""The probability at which a model's last column, on an empty row, is taken for the blank."""


class _Given(NamedTuple):
    texts: list[str] | None
    is_raw: bool
    """Whether X is other than pictures in floats, which are ready for the model."""


@dataclass(frozen=True, eq=False)
class CTC(Task):
    symbols: Any = None
    """What each column writes."""
    frames: Any = None
    """The fields of `Frames`."""
    lengthwise: Any = None
    """The column that frames are made of, and its axis along them, if that may vary."""
    is_normalized: bool = False
    """Whether the output holds probabilities, with no Softmax to find the logits behind."""
    alphabet: Any = field(default=None, metadata=NOT_STORED)

    job = "ctc"

    def configured(self, params: Mapping[str, Any]) -> Self:
        if not is_auto(params["loss"]):
            raise ValueError("OnnxCTC has a loss of its own. Leave loss at 'auto'.")
        return replace(self, alphabet=params["alphabet"])

    def read_target(self, X: Any, y: Any) -> _Given:
        is_raw = not _is_ready(X)
        return _Given(None if y is None else list(map(normalize, read_transcripts(y))), is_raw)

    def classes_in(self, first: Any, targets: Iterable[Any], reducer: Reducer) -> set[str]:
        texts = (normalize(text) for y in targets if y is not None for text in read_transcripts(y))
        return set().union(*reducer.gather(_words(texts)))

    def build(self, model: Any, problem: Problem, y: _Given, classes: Any) -> Bundle:
        words = _words(y.texts or ()) if classes is None else classes
        return build_model(
            model, problem, words, alphabet=self.alphabet, output=self.output, is_raw=y.is_raw
        )

    def fitted(self, network: Network, y: Any, classes: Any) -> Self:
        assert network.bundle.classes is not None
        symbols, task = network.bundle.classes.tolist(), super().fitted(network, y, classes)
        task = replace(task, symbols=symbols if BLANK in symbols else [BLANK, *symbols])
        probe = Probe(network, task._logits)
        empty = probe.scores(probe.length)
        is_normalized = bool(empty.min() >= 0 and np.allclose(empty.sum(1), 1, atol=0.05))
        if BLANK not in symbols:
            last = len(vocabulary.find_entries(network.bundle.config, self.alphabet) or ())
            shares = (empty if is_normalized else softmax(empty, 1)).mean(0)
            symbols.insert(last if shares[last] > _SURE else 0, BLANK)
        return replace(
            task,
            symbols=symbols,
            frames=tuple(probe.measure_frames()),
            lengthwise=(probe.key, probe.axis),
            is_normalized=is_normalized and not find_scores(network.tensor(task.output)).link,
        )

    @cached_property
    def _alphabet(self) -> Alphabet:
        return Alphabet(self.symbols)

    def read(self, reader: Reader, X: Any, y: Any = None) -> Rows:
        rows = reader.read(X)
        return rows if y is None or y.texts is None else with_one_width(rows)

    def _count_frames(self, rows: Rows) -> np.ndarray:
        key, axis = self.lengthwise
        column = rows.columns[key]
        lengths = column.lengths if isinstance(column, Ragged) else column.shape[axis or 0]
        return np.broadcast_to(Frames(*self.frames).count(lengths), len(rows)).astype(np.int64)

    def encode(self, y: _Given, rows: Rows) -> dict[str, Any]:
        if y.texts is None:
            return {}
        if len(y.texts) != len(rows):
            raise ValueError(f"X has {len(rows)} rows, but y has {len(y.texts)}.")
        alphabet, frames, encoded = self._alphabet, self._count_frames(rows), []
        for number, (text, count) in enumerate(zip(y.texts, frames)):
            if unknown := alphabet.lacks(pieces := alphabet.split(text)):
                raise ValueError(
                    f"row {number} of y has the characters {few(unknown)}, which are in neither "
                    "the model's alphabet nor the y that it was first fitted on. To add them, "
                    "train on them with a new estimator: OnnxCTC(fitted)."
                )
            encoded.append(labels := alphabet.encode(pieces))
            if count < (needed := max(1, len(labels) + np.sum(labels[1:] == labels[:-1]))):
                raise ValueError(
                    f"row {number} of y, {brief(repr(text), 60)}, needs {needed} frames, but the "
                    f"model makes {max(count, 0)} of that row of X. Check that the two belong "
                    "together; then stretch or split the row, or leave it out."
                )
        return {target_key(): Padded(encoded, "characters", PADDING, multiple=4), _FRAMES: frames}

    def has_loss(self, rows: Rows) -> bool:
        return target_key() in rows.columns

    def check(self, rows: Rows, batch_size: int) -> None:
        if not self.has_loss(rows):
            raise ValueError("fit needs y, with the text of each row.")

    def _logits(self, network: Network) -> Value:
        """Find the scores before any Softmax, as ``[rows, frames, classes]``."""
        output = network.tensor(self.output)
        scores = from_probabilities(output) if self.is_normalized else find_scores(output)
        z, width = network.by_row(scores.logits, self.output), len(self.symbols)
        if z.rank == 4 and 1 in z.shape[1:]:  # the height of a line
            z = op.Squeeze(z, [z.shape.index(1, 1)])
        if z.rank != 3:
            raise UnsupportedModelError(
                f"{self.output!r} is {z.type}, not a score for each row, frame and character."
            )
        is_last = scores.axis in (None, -1, output.rank - 1) and z.shape[2] == width
        if scores.axis is None and z.shape[1] == z.shape[2] == width:
            is_last = has_classes_last(network.bundle, self.output)
        z = swap_axes(z) if z.shape[1] == width and not is_last else z
        if z.shape[2] != width:
            raise ValueError(f"the alphabet is for {width} columns, but the model gives {z.type}.")
        return z

    def predictions(self, network: Network) -> dict[str, Value]:
        return {_COLUMNS: op.ArgMax(self._logits(network), axis=2, keepdims=0)}

    def terms(self, network: Network, data: Mapping[str, Value]) -> dict[str, Term]:
        z, (key, axis), frames = self._logits(network), self.lengthwise, data[_FRAMES]
        if axis is not None:
            expected = Frames(*self.frames).count(vector(size(data[key], axis)))
            fault = cast(op.Equal(expected, vector(size(z, 1))), np.int64) - 1
            frames = assume(frames + network.all_labelled(fault, IRREGULAR), frames.shape)
        return {"ctc": Term(z, ctc_loss(z, data[target_key()], frames, self.symbols.index(BLANK)))}

    def predict(self, reader: Reader, X: Any, run: Callable[[Rows], Arrays]) -> Arrays:
        rows = self.read(reader, X)
        frames, texts = self._count_frames(rows), np.full(len(rows), "", object)
        if len(heard := np.flatnonzero(frames > 0)):
            for row, columns in zip(heard, run(rows.select(heard))[_COLUMNS]):
                texts[row] = self._alphabet.decode(columns[: frames[row]])
        return {TEXT: texts}

    def score(self, model: Predictor, batches: Batches[Any]) -> float:
        """Score the texts, in y's case if the model has only one."""
        truths, texts, weights = list[str](), list[str](), list[np.ndarray]()
        for X, y, sample_weight in batches:
            truths += (own := list(map(normalize, read_transcripts(y))))
            texts += list(model.outputs(X)[TEXT])
            if len(texts) != len(truths):
                count = len(texts) - len(truths) + len(own)
                raise ValueError(f"X has {count} rows, but y has {len(own)}.")
            given = read_sample_weight(sample_weight, len(own))
            weights.append(np.ones(len(own)) if given is None else given)
        if self._alphabet.case not in (None, case := find_case("".join(truths))):
            texts = ["".join(recase(text, case)) for text in texts]
        return character_accuracy(list, InMemory((texts, truths, np.concatenate(weights)), 0))

    def described_in(self, bundle: Bundle) -> Bundle:
        bundle = vocabulary.write_alphabet(bundle, list(self.symbols), is_paddle(bundle))
        return replace(bundle, classes=None)


def _is_ready(X: Any, rank: int = 4) -> bool:
    if isinstance(X, Mapping):
        return any(map(_is_ready, X.values()))
    if isinstance(X, list | tuple):
        return bool(X) and rank > 3 and _is_ready(X[0], 3)
    return getattr(X, "ndim", 0) == rank and np.dtype(X.dtype).kind == "f"


def _words(texts: Iterable[str]) -> set[str]:
    """Collect the words, and the space if there is one. They show which symbols the texts need."""
    return {word for text in texts for word in [*text.split(" "), " " * (" " in text)]}
