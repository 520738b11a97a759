"""Which of a model's tensors `OnnxLearner` trains, which it predicts, and which is its encoding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnxcustom.data.rows import input_key
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph.builder import values_of
from onnxcustom.messages import few
from onnxcustom.step.network import Network
from onnxcustom.tasks.several import (
    AUTO,
    Losses,
    SeveralTasks,
    by_row,
    loss_of,
    named_targets,
    new_head,
)

NO_TARGET = "OnnxLearner requires y to be passed, but the target y is None."


def plan(network: Network, output: Any, losses: Losses, y: Any, classes: Any) -> SeveralTasks:
    """The task that the ``output`` and ``loss`` parameters and the first y describe."""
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
            heads[name] = new_head(network, name, loss, targets[name], declared)
        elif _is_own_loss(network, name, loss) or (loss == AUTO and y is None):
            heads[name] = None
        else:
            lack = NO_TARGET if y is None else f"y has no target for {name!r}."
            raise ValueError(f"{lack} If it is a loss itself, pass loss={{{name!r}: None}}.")
    outputs = _predicted(network, heads)
    read = set(values_of(network.graph.tensors[name] for name in outputs))
    given = {k: x for k, x in network.graph.inputs.items() if input_key(k) in network.data}
    unread = tuple(name for name, value in given.items() if value not in read)
    return SeveralTasks(losses, heads, outputs, _encoding(network, heads, outputs), unread)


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
    """A y with no names is for the one tensor that needs a target, if there is one."""
    needy = [name for name in names if not _is_own_loss(network, name, loss_of(losses, name)[0])]
    if y is not None and len(needy) > 1:
        raise ValueError(f"y must be a dict with a target for each of {few(needy)}.")
    return {} if y is None else dict.fromkeys(needy, y)


def _is_own_loss(network: Network, name: str, loss: Any) -> bool:
    return loss is None or (loss == AUTO and _looks_like_loss(network, name))


def _looks_like_loss(network: Network, name: str) -> bool:
    return name == "loss" or network.is_for_whole_batch(network.tensor(name))


def _is_surely_loss(network: Network, name: str) -> bool:
    """A number for the batch may be a mere statistic, and a lone "loss" may be a sum of money."""
    is_alone = network.outputs() == [name]
    return name == "loss" and (network.is_for_whole_batch(network.tensor(name)) or not is_alone)


def _predicted(network: Network, heads: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """The outputs and the trained tensors that have a result for each row and are not losses."""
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
