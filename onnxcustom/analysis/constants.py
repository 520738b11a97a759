"""Masks, tables of positions, and the names that exporters give to what is not learned."""

from __future__ import annotations

import re

import numpy as np

X_MEAN, X_STD, Y_MEAN, Y_STD = STANDARDIZING = tuple(
    f"standardize.{name}" for name in ("X_mean", "X_std", "y_mean", "y_std")
)
"""What `MLP` calls the statistics of its data. Exports are known by these names too."""
_SETTING = re.compile(r"(.*\.)?(running_mean|running_var|inv_freq|eps|epsilon)")
_STATISTIC = re.compile(r"(.*[._/])?(mean|std|stddev|istd)s?(:0)?", re.IGNORECASE)
_LITERAL = re.compile(r"(.*/)?Constant(_\d+)?_output_0|scalar_tensor\w*")
_ANONYMOUS = re.compile(r"val_\d+")
_ATTRIBUTE = re.compile(r"(\w+\.)+\w+|weight|bias")


def is_mask(array: np.ndarray) -> bool:
    """Whether an array holds only 0 and one other value: a huge negative one, or 1."""
    sample = array.reshape(-1)[:4096]
    others = np.unique(sample[sample != 0])
    if len(others) != 1 or not np.isin(array, [0, others[0]]).all():
        return False
    return bool(others[0] <= -1e4 or (others[0] == 1 and array.ndim > 1 and not array.all()))


def is_sinusoid(array: np.ndarray) -> bool:
    """Whether an array is a table of positions: its first column is a sine or cosine of the row."""
    if array.ndim < 2:
        return False
    column = array[..., 0].flat[:6].astype(float)
    pairs = np.stack([column[:-1], column[1:]], 1)
    waves = (np.sin([2, 3]), np.cos([2, 3]))
    tolerance = 1e-3 if array.itemsize < 4 else 1e-6
    return any((abs(pairs - wave) < tolerance).all(1).any() for wave in waves)


def is_setting(name: str) -> bool:
    """Whether a name is one that libraries give to statistics and constants."""
    return bool(_SETTING.fullmatch(name))


def is_statistic(name: str) -> bool:
    """Whether a name is one that people give to the mean or the spread of their data."""
    return bool(_STATISTIC.fullmatch(name))


def is_literal(name: str, array: np.ndarray) -> bool:
    """Whether PyTorch's exporters took the tensor from the code of ``forward``."""
    return bool(_LITERAL.fullmatch(name) or (array.size == 1 and _ANONYMOUS.fullmatch(name)))


def is_attribute(name: str) -> bool:
    """Whether a name in a PyTorch export is that of a module's own tensor."""
    return bool(_ATTRIBUTE.fullmatch(name))
