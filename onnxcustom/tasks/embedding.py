"""Training a model to give near vectors to items that belong together."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from onnxcustom.analysis.outputs import feature_axis
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.arrays import as_numbers, check_cast, check_length, read_sample_weight
from onnxcustom.data.batches import Batches
from onnxcustom.data.labels import dense, read_labels
from onnxcustom.data.rows import BATCH, Arrays, Rows, input_key, joined, target_key
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph import Function, Value, Values, op
from onnxcustom.graph.control import scan
from onnxcustom.graph.tensors import arange, assume, reshape, size, swap_axes, vector
from onnxcustom.models.recipe import LastLayer
from onnxcustom.processors import items
from onnxcustom.processors.items import IDENTITIES, count_items, item_key
from onnxcustom.processors.reader import Reader
from onnxcustom.processors.text.reader import PromptProcessor, TextProcessor
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Term
from onnxcustom.step.parameters import is_auto
from onnxcustom.tasks import retrieval
from onnxcustom.tasks.base import Predictor, Task
from onnxcustom.tasks.pooling import Pooling, check_pooling
from onnxcustom.tasks.prompts import Prompt, count_unpooled, prompts_for, read_prompt
from onnxcustom.training import BaseLearningLoss
from onnxcustom.training.base import check_number
from onnxcustom.training.contrastive import (
    CoSENT,
    EmbeddingLoss,
    InfoNCE,
    SupervisedContrastive,
    Supervision,
)
from onnxcustom.training.names import choose

EMBEDDING = "embedding"
_POOLED_OUTPUT, _TOKEN_OUTPUTS = "sentence_embedding", ("last_hidden_state", "token_embeddings")
_DEFAULT_LOSSES = {kind.supervision: kind for kind in (InfoNCE, CoSENT, SupervisedContrastive)}
_FORMS = {
    "matches": "rows of (anchor, positive, negatives...) and no y",
    "similarities": "pairs with a similarity in y",
    "labels": "single items with a label in y",
}


@dataclass(frozen=True, eq=False)
class Embedding(Task):
    """Its loss is None for the one that suits the rows."""

    pooling: str = "auto"
    normalize: bool | str = "auto"
    n_components: int = 0
    at_once: int | None = None
    """The most rows of a batch that go through the model at a time."""
    features: int = 0
    """The size of the output's axis of features."""
    width: int = 0
    """The length of a vector."""
    is_pooled: bool = False
    """Whether the output is one vector for each row already."""
    prompt: Prompt = "auto"

    gives_features = True

    def configured(self, params: Mapping[str, Any]) -> Self:
        check_pooling(params["pooling"], normalize := params["normalize"])
        check_number("n_components", params["n_components"], "[1, inf)", Integral)
        task, size = super().configured(params), params["batch_size"]
        is_split = params["accumulate"] > 1 and task.compares_rows and not is_auto(size)
        return replace(
            task,
            pooling=params["pooling"],
            normalize=normalize if is_auto(normalize) else bool(normalize),
            n_components=int(params["n_components"]),
            prompt=read_prompt(params["prompt"]),
            at_once=size if is_split else None,
        )

    def with_loss(self, loss: Any) -> Self:
        if is_auto(loss):
            return replace(self, loss=None)
        if not isinstance(loss := choose("loss", loss, BaseLearningLoss), EmbeddingLoss):
            raise ValueError(
                f"loss must be InfoNCE, CoSENT, Triplet or SupervisedContrastive, not {loss!r}."
            )
        return replace(self, loss=copy(loss))

    @property
    def compares_rows(self) -> bool:
        return self.loss is None or self.loss.compares_rows

    def table_of(self, X: Any) -> Any:
        return items.first_vectors(X)

    def has_positions(self, X: Any, y: Any, sizes: tuple[Any, ...]) -> bool:
        return True  # it pools for itself

    def last_layer(self, y: Any, classes: Any, rank: int) -> LastLayer:
        return LastLayer(self.n_components)

    def fitted(self, network: Network, y: Any, classes: Any) -> Self:
        task = replace(self, output=_output(network, self.output, self.pooling))
        x, config = task._features(network), network.bundle.config
        if not config.pools_prompt and not any(prompts_for(network.bundle, self.prompt, 2)):
            warnings.warn(
                "The model's pooling has include_prompt=False, but a prompt that is part of a text "
                f"is pooled with it. Choose one of {list(config.prompts)} with prompt= instead.",
                stacklevel=2,
            )
        task = replace(task, features=network.row_shape(x)[-1], is_pooled=x.rank == 2)
        return replace(task, width=network.row_shape(task.predictions(network)[EMBEDDING])[0])

    @staticmethod
    def as_rows(X: Any) -> Any:
        return items.as_table(X)

    def read(self, reader: Reader, X: Any, y: Any = None) -> Rows:
        given = items.split(X, reader.types)
        rows = items.joined_items(self._read_items(reader, given), given)
        if not self.width:  # these are the first rows
            items.check_orientation(len(rows), len(given))
        return rows

    def _read_items(self, reader: Reader, given: list[Any]) -> list[Rows]:
        prompts = prompts_for(reader.processors.bundle, self.prompt, len(given))
        return [reader.read(X, PromptProcessor, prompt) for X, prompt in zip(given, prompts)]

    def encode(self, y: Any, rows: Rows) -> dict[str, Any]:
        """Read y as labels or as similarities, by the number of items in a row."""
        if y is None:
            return {}
        self.loss_for(count := count_items(rows), has_target=True)
        target = _read_target(y, count)
        return {target_key(): _numbered(target) if count == 1 else target}

    def strata(self, rows: Rows) -> np.ndarray | None:
        labels = rows.columns.get(target_key())
        return labels[:] if labels is not None and count_items(rows) == 1 else None

    def has_loss(self, rows: Rows) -> bool:
        return not rows.fields.keys().isdisjoint([target_key(), IDENTITIES])

    def check(self, rows: Rows, batch_size: int) -> None:
        self.loss_for(count_items(rows), has_target=target_key() in rows.fields)
        if self.compares_rows:
            _check_contrast(rows, batch_size)

    def predict(self, reader: Reader, X: Any, run: Callable[[Rows], Arrays]) -> Arrays:
        """Give the vectors, with the `IDENTITIES` where a row has several items."""
        parts = self._read_items(reader, given := items.split(X, reader.types))
        vectors = [run(rows)[EMBEDDING] for rows in parts]
        if len(vectors) == 1:
            return {EMBEDDING: vectors[0]}
        identities = items.joined_items(parts, given).columns[IDENTITIES][:]
        return {EMBEDDING: np.stack(vectors, axis=1), IDENTITIES: identities}

    def score(self, model: Predictor, batches: Batches[Any]) -> float:
        whole = joined([_beside_truth(model.outputs(X), *rest) for X, *rest in batches])
        vectors, truth, weights = whole[EMBEDDING], whole["truth"], whole["weight"]
        if vectors.ndim == 2:
            return retrieval.score_labels(vectors, _numbered(truth), weights)
        items.check_orientation(*vectors.shape[:2])
        measure = retrieval.score_matches if truth.ndim == 2 else retrieval.score_similarities
        return measure(vectors, truth, weights)

    def converted(self, predictions: Mapping[str, Value]) -> dict[str, Value]:
        return {"variable": predictions[EMBEDDING]}

    def predictions(self, network: Network) -> dict[str, Value]:
        x, pooling = self._features(network), self._pooling(network.bundle)
        if self.is_pooled and self.pooling != "auto":
            raise ValueError(
                f"{self.output!r} is one vector for each row, so it has no positions to pool. "
                "Leave out pooling, or choose an earlier tensor with output=."
            )
        skipped = count_unpooled(network.bundle, self.prompt) if self.pooling == "auto" else 0
        if skipped and self.is_pooled:
            raise UnsupportedModelError(
                f"the pooling has include_prompt=False, but {self.output!r} is pooled together "
                "with the prompt. Choose the tokens' vectors with output=."
            )
        is_token = None if self.is_pooled else _mask(network)
        return {EMBEDDING: pooling(x, is_token, network.bundle, skipped)}

    def terms(self, network: Network, data: Mapping[str, Value]) -> dict[str, Term]:
        count = data[IDENTITIES].shape[1] if IDENTITIES in data else 1
        assert isinstance(count, int)
        loss = self.loss_for(count, has_target=target_key() in data)
        encoder = Function(network.data, self.predictions(network))
        vectors = [
            self._encoded(encoder, {key: data[item_key(key, position)] for key in network.data})
            for position in range(count)
        ]
        stacked = op.Concat(*(op.Unsqueeze(v, [1]) for v in vectors), axis=1)
        target = data[IDENTITIES if loss.supervision == "matches" else target_key()]
        losses = loss.loss(stacked if count > 1 else vectors[0], target)
        term = Term(encoder.outputs[EMBEDDING], losses, compares_rows=loss.compares_rows)
        return {self.output: term}

    def loss_for(self, count: int, *, has_target: bool) -> EmbeddingLoss:
        """Choose the loss for rows of this many items, and check that it suits them."""
        kind = supervision(count, has_target=has_target)
        loss = self.loss or _DEFAULT_LOSSES[kind]()
        if loss.supervision != kind or not loss.takes(count):
            least = ", with at least one negative" if loss.least_items > 2 else ""
            raise ValueError(
                f"{loss!r} needs {_FORMS[loss.supervision]}{least}, but X has {count} item(s) in a "
                f"row, and y is {'given' if has_target else 'None'}. loss='auto' takes "
                f"{_DEFAULT_LOSSES[kind].__name__} for those."
            )
        return loss

    def described_in(self, bundle: Bundle) -> Bundle:
        """Give the bundle a configuration that makes other libraries pool as this does."""
        bundle = super().described_in(bundle)
        if isinstance(self.prompt, str | None) and self.prompt not in (
            "auto",
            bundle.config.default_prompt,
        ):
            bundle = bundle.with_config(default_prompt=self.prompt)
        if bundle.head and bundle.config.states("pooling_width"):
            bundle = bundle.with_config(pooling_width=self.features)
        # Without modules, sentence-transformers has defaults of its own for a config.json.
        is_told = bundle.config.modules or bundle.companion("config.json") is None
        if is_told and (self.pooling, self.normalize) == ("auto", "auto"):
            return bundle
        is_chosen = self.pooling != "auto"
        return self._pooling(bundle).described_in(bundle, self.features, is_chosen=is_chosen)

    def _pooling(self, bundle: Bundle) -> Pooling:
        return Pooling.of(bundle, self.pooling, self.normalize, is_pooled=self.is_pooled)

    def _features(self, network: Network) -> Value:
        """Build the output as (rows, features), or as (rows, positions, features)."""
        tensor = network.tensor(self.output)
        x = network.by_row(tensor, self.output)
        if all(dim == 1 for dim in x.shape[2:]):
            return op.Flatten(x)
        if feature_axis(tensor) == 1:
            return swap_axes(op.Reshape(x, [0, 0, -1]))
        return x if x.rank == 3 else op.Reshape(x, vector(0, -1, size(x, -1)))

    def _encoded(self, encoder: Function, columns: Values) -> Value:
        """Build the vectors of one item of each row.

        A Scan's gradient runs its body again, so only one part's activations are ever in memory,
        though the loss sees all the vectors.
        """
        if self.at_once is None:
            return encoder.resized(columns)[EMBEDDING]
        rows = vector(size(next(iter(columns.values())), 0))
        part = op.Min(rows, self.at_once)

        def encode(start: Value) -> list[Value]:
            # The size is left unknown outside the body. Otherwise the gradient would stack the
            # activations of all the parts, to make one large product of them.
            picks = op.Mod(start + arange(part), rows)
            taken = {key: op.Gather(column, picks) for key, column in columns.items()}
            return [encoder.resized(taken)[EMBEDDING]]

        (parts,) = scan(encode, [], [op.Range(0, reshape(rows), reshape(part))])
        vectors = op.Slice(reshape(parts, -1, size(parts, 2)), [0], rows)
        return assume(vectors, (BATCH, *encoder.outputs[EMBEDDING].shape[1:]))


def supervision(count: int, *, has_target: bool) -> Supervision:
    """Tell what rows of this many items say, with or without a y."""
    if has_target and count <= 2:
        return "labels" if count == 1 else "similarities"
    if not has_target and count >= 2:
        return "matches"
    raise ValueError(
        f"OnnxEmbedder requires y to be passed, but the target y is None, and X has single items. "
        f"It takes {'; or '.join(_FORMS.values())}."
        if count == 1
        else f"y was given, but X has {count} items in a row. Pass {'; or '.join(_FORMS.values())}."
    )


def _beside_truth(found: Arrays, y: Any, sample_weight: Any) -> Arrays:
    vectors = found[EMBEDDING]
    count = 1 if vectors.ndim == 2 else vectors.shape[1]
    is_matches = supervision(count, has_target=y is not None) == "matches"
    truth = found[IDENTITIES] if is_matches else _read_target(y, count)
    check_length(truth, len(vectors), "y")
    weights = read_sample_weight(sample_weight, len(vectors))
    weights = np.ones(len(vectors)) if weights is None else weights
    return {EMBEDDING: vectors, "truth": truth, "weight": weights}


def _numbered(labels: np.ndarray) -> np.ndarray:
    return np.unique(labels, return_inverse=True)[1].astype(np.int64)


def _read_target(y: Any, count: int) -> np.ndarray:
    """Read the labels of single items, or the similarities of pairs."""
    if supervision(count, has_target=True) == "labels":
        target = dense(read_labels(y))
    else:
        try:
            target = np.asarray(dense(as_numbers(y, "y")), float)
        except ValueError as error:
            raise ValueError(f"y has to be the similarity of each pair. {error}") from None
        check_cast(target, target.dtype, "y")
    if target.ndim == 0 or target.size != len(target):
        raise ValueError(f"y has the shape {target.shape}, but it needs one value for each row.")
    return np.ravel(target)


def _check_contrast(rows: Rows, batch_size: int) -> None:
    """Raise if a loss that compares these rows could only be 0."""
    count, target = count_items(rows), rows.columns.get(target_key())
    if target is not None:
        target = target.take(slice(None) if rows.subset is None else rows.subset)
        values = len(np.unique(target))
        if values == 1:
            raise ValueError(
                f"y has one class or value in all of its {len(rows)} sample(s), so there is "
                "nothing to contrast. For pairs that all match, leave out y."
            )
        if count == 1 and values == len(target):
            raise ValueError("no two items have the same label, so none belong together.")
    if count <= 2 and min(batch_size, len(rows)) < (least := 4 - count):
        raise ValueError(
            f"the loss compares the rows of a batch, so it needs at least {least}, but there are "
            f"{len(rows)} sample(s) and batch_size={batch_size}."
        )


def _output(network: Network, chosen: str | None, pooling: str) -> str:
    names = network.outputs(chosen)
    usual = (_POOLED_OUTPUT, *_TOKEN_OUTPUTS) if pooling == "auto" else _TOKEN_OUTPUTS
    found = [name for name in usual if name in names and chosen is None]
    return network.only_output(found[:1] or names)


def _mask(network: Network) -> Value | None:
    """Find the input that is 1 at tokens and 0 at padding, if the model has one."""
    name = TextProcessor(network.bundle).mask
    if name is not None and input_key(name) in network.data:
        return network.data[input_key(name)]
    if doubtful := [name for name in network.graph.inputs if "mask" in name.lower()]:
        raise UnsupportedModelError(
            f"the model has the input {doubtful[0]!r}, so there may be padding to leave out of the "
            "pooling. Call it 'attention_mask' and give it in X, if it is 1 at tokens and 0 at "
            "padding; or pool with Head(model, pooling='mean', mask=...)."
        )
    return None
