"""The components that a parameter may give by name, such as ``optimizer="adam"``."""

from __future__ import annotations

from dataclasses import is_dataclass
from typing import Any, TypeVar

from onnxcustom.messages import hint
from onnxcustom.training import averages, contrastive, losses, penalties, updates
from onnxcustom.training.base import BaseLearningOnnx
from onnxcustom.training.base_loss import BaseLearningLoss

Component = TypeVar("Component", bound=BaseLearningOnnx)

BY_NAME: dict[str, type[BaseLearningOnnx]] = {
    name.lower(): member
    for module in (losses, contrastive, updates, penalties, averages)
    for name, member in vars(module).items()
    if is_dataclass(member) and isinstance(member, type) and issubclass(member, BaseLearningOnnx)
}
"""All components but the base classes are dataclasses. Case and underscores do not count."""


def choose(setting: str, value: Any, base: type[Component]) -> Component:
    """The component that a parameter holds or names, checked."""
    if isinstance(value, str):
        members = {name: kind for name, kind in BY_NAME.items() if issubclass(kind, base)}
        if (member := members.get(value.lower().replace("_", ""))) is None:
            raise ValueError(f"{setting}={value!r} is not known. {hint(value, members)}")
        value = member()
    if not isinstance(value, base):
        raise ValueError(f"{setting} must be a name or a {base.__name__} object, not {value!r}.")
    value.check()
    return value


def choose_loss(setting: str, value: Any) -> BaseLearningLoss:
    """A loss that compares a prediction with its target."""
    loss = choose(setting, value, BaseLearningLoss)
    if isinstance(loss, contrastive.EmbeddingLoss):
        raise ValueError(f"{loss!r} is a loss for embeddings. Use it with OnnxEmbedder.")
    return loss
