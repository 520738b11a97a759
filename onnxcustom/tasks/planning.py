"""Which of a model's tensors `OnnxLearner` trains, which it predicts, and which is its encoding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np
from scipy import sparse

from onnxcustom.analysis.logits import find_scores
from onnxcustom.data.frames import column_names, is_by_name
from onnxcustom.data.labels import dense, read_labels
from onnxcustom.data.rows import input_key
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph import Value
from onnxcustom.graph.builder import values_of
from onnxcustom.messages import few
from onnxcustom.step.network import Network
from onnxcustom.tasks.base import Task
from onnxcustom.tasks.classification import Classification
from onnxcustom.tasks.positions import Positions, picks_position
from onnxcustom.tasks.regression import Regression, read_numbers
from onnxcustom.training.base import check_number
from onnxcustom.training.names import choose_loss

NO_TARGET = "OnnxLearner requires y to be passed, but the target y is None."
AUTO = "auto"
Weighted = tuple[Any, float]
"""A loss and its weight. The loss may be `AUTO`, or None for a tensor that is a loss itself."""
Losses = Weighted | dict[str, Weighted]


def read_losses(loss: Any) -> Losses:
    """Check the ``loss`` parameter, and take private copies of its components."""
    if not isinstance(loss, Mapping):
        return _weighted("loss", loss)
    if not loss:
        raise ValueError("loss is an empty dict. Give a loss for at least one output.")
    losses = {name: _weighted(f"loss[{name!r}]", item) for name, item in loss.items()}
    if not any(weight for _, weight in losses.values()):
        raise ValueError("every weight in loss is zero, so there is nothing to learn from.")
    return losses


def _weighted(setting: str, item: Any) -> Weighted:
    loss, weight = item if isinstance(item, tuple | list) and len(item) == 2 else (item, 1.0)
    check_number(f"the weight in {setting}", weight, "[0, inf)")
    if loss is not None and loss != AUTO:
        loss = copy(choose_loss(setting, loss))
    return loss, float(weight)


def loss_of(losses: Losses, name: str) -> Weighted:
    return losses[name] if isinstance(losses, dict) else losses


def named_targets(y: Any, names: Any) -> dict[str, Any] | None:
    """Return y by name, if it is a dict, a structured array, or a frame of columns in `names`."""
    if is_by_name(y):
        return dict(y)
    if isinstance(y, np.ndarray) and y.dtype.names:
        return {name: y[name] for name in y.dtype.names}
    if (columns := column_names(y)) is not None and all(column in names for column in columns):
        return {name: y[name] for name in columns}
    return None


def holds_names(y: Any) -> bool:
    """Tell whether a target holds strings or booleans, which can only be classes."""
    array = y if hasattr(y, "toarray") else np.asarray(y)
    if array.dtype == object:
        return any(isinstance(item, str) for item in array.flat)
    return array.dtype.kind in "TUb"


def plan(network: Network, output: Any, losses: Losses, y: Any, classes: Any) -> dict[str, Any]:
    """Work out the fields of `SeveralTasks` from ``output``, ``loss`` and the first y."""
    targets = named_targets(y, network.graph.tensors)
    names = _trained(network, output, losses, targets, y)
    if targets is None:
        targets = _with_plain_target(network, names, losses, y)
    heads: dict[str, dict[str, Any] | None] = {}
    for name in names:
        loss, _ = loss_of(losses, name)
        if name in targets and loss is None:
            raise ValueError(f"y has a target for {name!r}, which loss says is a loss itself.")
        if name in targets:
            declared = classes.get(name) if isinstance(classes, Mapping) else classes
            heads[name] = _new_head(network, name, loss, targets[name], declared)
        elif _is_own_loss(network, name, loss) or (loss == AUTO and y is None):
            heads[name] = None
        else:
            lack = NO_TARGET if y is None else f"y has no target for {name!r}."
            raise ValueError(f"{lack} If it is a loss itself, pass loss={{{name!r}: None}}.")
    outputs = _predicted(network, heads)
    read = set(values_of(network.graph.tensors[name] for name in outputs))
    given = {k: x for k, x in network.graph.inputs.items() if input_key(k) in network.data}
    unread = tuple(name for name, value in given.items() if value not in read)
    encoding = _encoding(network, heads, outputs)
    return {"heads": heads, "outputs": outputs, "encoding": encoding, "loss_inputs": unread}


def _trained(
    network: Network, output: Any, losses: Losses, targets: Mapping[str, Any] | None, y: Any
) -> list[str]:
    named = {"loss": losses if isinstance(losses, dict) else None, "output": output, "y": targets}
    lists = {key: network.outputs(names) for key, names in named.items() if names}
    if lists:
        (first, names), *others = lists.items()
        for setting, other in others:
            if extra := [name for name in other if name not in names]:
                raise ValueError(
                    f"{setting} names {few(extra)}, but {first} names only {few(names)}."
                )
        return names
    assert isinstance(losses, tuple)
    floats = network.outputs()
    own = [name for name in floats if _looks_like_loss(network, name)]
    if own and losses[0] in (AUTO, None):
        names = ["loss"] if "loss" in own else own
        if y is not None and losses[0] == AUTO and not _is_surely_loss(network, names[0]):
            raise ValueError(
                f"y was given, but {names[0]!r} may be the model's own loss, which takes none. "
                "Pass loss=None to minimise it, or a loss such as 'squared_error' to train on y."
            )
    elif y is None or losses[0] is None:
        raise ValueError(f"{NO_TARGET} If one of {few(floats)} is a loss, name it with output=.")
    else:
        names = [name for name in floats if name not in own]
    if len(names) != 1:
        raise ValueError(
            f"it is not clear which of the float outputs {few(floats)} to train. Choose one with "
            "output=, or pass y or loss as a dict by output name."
        )
    return names


def _with_plain_target(
    network: Network, names: list[str], losses: Losses, y: Any
) -> dict[str, Any]:
    """Give a y with no names to the one tensor that needs a target, if there is one."""
    needy = [name for name in names if not _is_own_loss(network, name, loss_of(losses, name)[0])]
    if y is not None and len(needy) > 1:
        raise ValueError(f"y must be a dict with a target for each of {few(needy)}.")
    return {} if y is None else dict.fromkeys(needy, y)


def _is_own_loss(network: Network, name: str, loss: Any) -> bool:
    return loss is None or (loss == AUTO and _looks_like_loss(network, name))


def _looks_like_loss(network: Network, name: str) -> bool:
    return name == "loss" or network.is_for_whole_batch(network.tensor(name))


def _is_surely_loss(network: Network, name: str) -> bool:
    """Tell a loss from a statistic of the batch, and from a lone "loss" that is a sum of money."""
    is_alone = network.outputs() == [name]
    return name == "loss" and (network.is_for_whole_batch(network.tensor(name)) or not is_alone)


def _predicted(network: Network, heads: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Find the row shape of each output or trained tensor that has rows and is not a loss."""
    shapes, has_own_loss = {}, None in heads.values()
    for name in dict.fromkeys([*network.graph.outputs, *heads]):
        value = network.graph.tensors[name]
        is_loss = _looks_like_loss(network, name) or (has_own_loss and "loss" in name.lower())
        if name in heads:
            is_loss = heads[name] is None
        if is_loss or value.type.container:
            continue
        # Such as the last state of an LSTM, whose rows come second.
        if name not in heads and (network.row_axis(value) or network.lacks(value)):
            continue
        try:
            shapes[name] = network.row_shape(by_row(network, name))
        except UnsupportedModelError:  # it has no result for each row
            continue
    return shapes


def _encoding(network: Network, heads: Mapping[str, Any], outputs: Mapping[str, Any]) -> str | None:
    tensors = network.graph.tensors
    floats = [name for name in outputs if name in heads or name in network.outputs()]
    behind = set(values_of(tensors[name] for name in heads))
    codes = [name for name in floats if name not in heads and tensors[name] in behind]
    trained = [name for name in floats if name in heads]
    return next((names[0] for names in (floats, codes, trained) if len(names) == 1), None)


def _new_head(network: Network, name: str, loss: Any, y: Any, classes: Any) -> dict[str, Any]:
    with about(name):
        if _are_labels(network, name, y) if loss == AUTO else loss.takes_labels:
            if classes is None and _are_positions(network, name, y):
                return head_of(Positions(name).with_loss(loss).fitted(network, y, None))
            task = Classification(name).with_loss(loss)
            return head_of(task.fitted(network, read_labels(y), classes))
        return head_of(Regression(name).with_loss(loss).fitted(network, read_numbers(y), None))


def head_of(task: Task) -> dict[str, Any]:
    """Return the entry of `SeveralTasks.heads` for a tensor with a target."""
    return {key: value for key, value in vars(task).items() if key != "loss"}


def _are_positions(network: Network, name: str, y: Any) -> bool:
    return np.shape(y)[1:] in ((), (1,)) and not holds_names(y) and picks_position(network, name)


def _are_labels(network: Network, name: str, y: Any) -> bool:
    if holds_names(y):
        return True
    numbers = y if sparse.issparse(y) else read_numbers(y)
    row = network.row_shape(by_row(network, name))
    if numbers.dtype.kind != "f" and find_scores(network.tensor(name)).link is not None:
        return True
    return math.prod(numbers.shape[1:]) < math.prod(row) and not (dense(numbers) % 1).any()


def by_row(network: Network, name: str) -> Value:
    return network.by_row(network.tensor(name), name)


@contextmanager
def about(name: str) -> Iterator[None]:
    """Say which target an error is about."""
    try:
        yield
    except ValueError as error:
        error.args = (f"for {name!r}: {error}",)
        raise
