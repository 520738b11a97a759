"""Training a model to give near vectors to items that belong together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxcustom.analysis.outputs import feature_axis
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.arrays import as_numbers, check_cast
from onnxcustom.data.labels import dense, read_labels
from onnxcustom.data.rows import BATCH, Rows, input_key, target_key
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph import Function, Value, Values, op
from onnxcustom.graph.control import scan
from onnxcustom.graph.tensors import arange, assume, reshape, size, swap_axes, vector
from onnxcustom.processors.items import IDENTITIES, count_items, item_key
from onnxcustom.processors.text.reader import TextReader
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Term
from onnxcustom.stored.pickling import stored_task
from onnxcustom.tasks.pooling import Pooling
from onnxcustom.training.contrastive import (
    CoSENT,
    EmbeddingLoss,
    InfoNCE,
    SupervisedContrastive,
    Supervision,
)

EMBEDDING = "embedding"
_POOLED_OUTPUT, _TOKEN_OUTPUTS = "sentence_embedding", ("last_hidden_state", "token_embeddings")
_DEFAULT_LOSSES = {kind.supervision: kind for kind in (InfoNCE, CoSENT, SupervisedContrastive)}
_FORMS = {
    "matches": "rows of (anchor, positive, negatives...) and no y",
    "similarities": "pairs with a similarity in y",
    "labels": "single items with a label in y",
}


@stored_task
@dataclass(frozen=True, eq=False)
class Embedding:
    output: str
    loss: EmbeddingLoss | None
    """None is the one that suits the rows."""
    pooling: str
    normalize: bool | str
    at_once: int | None
    """The most rows of a batch that go through the model at a time."""
    features: int = 0
    """The size of the output's axis of features."""
    width: int = 0
    """The length of a vector."""
    is_pooled: bool = False
    """Whether the output is one vector for each row already."""

    @classmethod
    def of(cls, network: Network, output: str | None, **settings: Any) -> Embedding:
        task = cls(_output(network, output, settings["pooling"]), **settings)
        x = task._features(network)
        task = replace(task, features=network.row_shape(x)[-1], is_pooled=x.rank == 2)
        return replace(task, width=network.row_shape(task.predictions(network)[EMBEDDING])[0])

    def predictions(self, network: Network) -> dict[str, Value]:
        x, pooling = self._features(network), self._pooling(network.bundle)
        if self.is_pooled and self.pooling != "auto":
            raise ValueError(
                f"{self.output!r} is one vector for each row, so it has no positions to pool. "
                "Leave out pooling, or choose an earlier tensor with output=."
            )
        return {EMBEDDING: pooling(x, None if self.is_pooled else _mask(network), network.bundle)}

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

    def loss_for(self, items: int, *, has_target: bool) -> EmbeddingLoss:
        """The loss on rows of this many items, seen to suit them."""
        kind = supervision(items, has_target=has_target)
        loss = self.loss or _DEFAULT_LOSSES[kind]()
        if loss.supervision != kind or not loss.takes(items):
            least = ", with at least one negative" if loss.least_items > 2 else ""
            raise ValueError(
                f"{loss!r} needs {_FORMS[loss.supervision]}{least}, but X has {items} item(s) in a "
                f"row, and y is {'given' if has_target else 'None'}. loss='auto' takes "
                f"{_DEFAULT_LOSSES[kind].__name__} for those."
            )
        return loss

    def described_in(self, bundle: Bundle) -> Bundle:
        """The bundle, with a configuration that makes other libraries pool as this does."""
        if (self.pooling, self.normalize) == ("auto", "auto"):
            return bundle
        is_chosen = self.pooling != "auto"
        return self._pooling(bundle).described_in(bundle, self.features, is_chosen=is_chosen)

    def _pooling(self, bundle: Bundle) -> Pooling:
        return Pooling.of(bundle, self.pooling, self.normalize, is_pooled=self.is_pooled)

    def _features(self, network: Network) -> Value:
        """The output as (rows, features), or as (rows, positions, features)."""
        tensor = network.tensor(self.output)
        x = network.by_row(tensor, self.output)
        if all(dim == 1 for dim in x.shape[2:]):
            return op.Flatten(x)
        if feature_axis(tensor) == 1:
            return swap_axes(op.Reshape(x, [0, 0, -1]))
        return x if x.rank == 3 else op.Reshape(x, vector(0, -1, size(x, -1)))

    def _encoded(self, encoder: Function, columns: Values) -> Value:
        """The vectors of one item of each row.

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


def supervision(items: int, *, has_target: bool) -> Supervision:
    """What rows of this many items say, with or without a y."""
    if has_target and items <= 2:
        return "labels" if items == 1 else "similarities"
    if not has_target and items >= 2:
        return "matches"
    raise ValueError(
        f"OnnxEmbedder requires y to be passed, but the target y is None, and X has single items. "
        f"It takes {'; or '.join(_FORMS.values())}."
        if items == 1
        else f"y was given, but X has {items} items in a row. Pass {'; or '.join(_FORMS.values())}."
    )


def read_target(y: Any, items: int) -> np.ndarray:
    """The labels of single items, or the similarities of pairs."""
    if supervision(items, has_target=True) == "labels":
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


def check_contrast(rows: Rows, batch_size: int) -> None:
    """Raise if a loss that compares these rows could only be 0."""
    count, target = count_items(rows), rows.columns.get(target_key())
    if target is not None:
        target = target if rows.subset is None else target[rows.subset]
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
    """The input that is 1 at tokens and 0 at padding, if the model has one."""
    name = TextReader(network.bundle, None).mask
    if name is not None and input_key(name) in network.data:
        return network.data[input_key(name)]
    if doubtful := [name for name in network.graph.inputs if "mask" in name.lower()]:
        raise UnsupportedModelError(
            f"the model has the input {doubtful[0]!r}, so there may be padding to leave out of the "
            "pooling. Call it 'attention_mask' and give it in X, if it is 1 at tokens and 0 at "
            "padding; or pool with Head(model, pooling='mean', mask=...)."
        )
    return None
