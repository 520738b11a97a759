"""Patterns in a tensor's numbers. Learned tensors look like noise, and computed ones do not.

Each test reads a bounded part of a tensor of noise, so that large models cost no more than small.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnxcustom.cache import once_for_each_weight

_LINES = 16
"""How many lines are looked at along each axis."""
_ORDER = 12
"""A sinusoid under a Blackman window is a sum of five, so ten elements predict the next."""
_TOLERANCE = 3e-4
"""Above the rounding of float16, and below what a few steps of training do to a filter."""


def is_uniform(array: np.ndarray) -> bool:
    return bool((array.flat[:64] == array.flat[0]).all() and array.min() == array.max())


def is_identity(array: np.ndarray) -> bool:
    """Whether a matrix or a kernel passes each channel on to itself, all times one number."""
    return is_diagonal(array) and is_uniform(array[array != 0])


def is_diagonal(array: np.ndarray) -> bool:
    """Whether a matrix or a kernel connects each channel only to itself, through one number."""
    if array.ndim < 2 or not 1 < np.count_nonzero(array[:2]) <= 2 or min(array.shape[:2]) < 2:
        return False
    rows, columns, *_ = np.nonzero(array)
    return np.array_equal(rows, columns) and len(rows) == len(set(rows))


def is_selection(array: np.ndarray) -> bool:
    """Whether a matrix or a kernel of zeros and ones only picks, reorders or groups its inputs."""
    if array.ndim < 2 or not all(np.isin(x, (0, 1)).all() for x in (array.flat[:64], array)):
        return False
    ones = array.reshape(len(array), -1) != 0
    return not ones.all() and any((ones.sum(axis) == 1).all() for axis in (0, 1))


def is_round(array: np.ndarray, digits: int = 6) -> bool:
    """Whether the numbers are as short as those that people type. A learned float32 has 7 to 9."""
    sample = array.flat[:: max(1, array.size // 61)]
    digits = digits if array.size > 2 else min(digits, 4)  # two numbers may be short by chance
    return all(array.dtype.type(f"{x:.{digits}g}") == x for x in sample)


def is_ramp(array: np.ndarray) -> bool:
    """Whether the numbers go up or down in equal steps along some axis, as indices and grids do."""
    return any(
        all(map(_is_straight, lines)) and bool(np.ptp(lines, axis=1).any())
        for lines in _lines(array, shortest=3)
    )


@once_for_each_weight
def is_smooth(array: np.ndarray) -> bool:
    """Whether a formula gives each line along some axis: a wave, a window, a filter, a curve."""
    for lines in _lines(array, shortest=8):
        telling = 0
        for line in lines:
            if _is_straight(line) or len(np.unique(abs(line))) < 3:
                continue
            follows = _is_mirrored(line) or _is_predictable(line)
            if follows is False:
                break
            telling += follows is True
        else:
            if 2 * telling >= len(lines):
                return True
    return False


def is_symmetric_kernel(array: np.ndarray) -> bool:
    """Whether a convolution's kernels mirror themselves along each axis, as blurs and edges do."""
    axes = [axis for axis in range(2, array.ndim) if array.shape[axis] > 2]
    kernels = array[:_LINES, :_LINES].astype(float)
    within = tuple(range(2, array.ndim))
    if not any(np.ptp(kernels, axis).any() for axis in axes):
        return False
    # A Dirac kernel is an identity, and binary or ternary ones may be symmetric by chance.
    if np.count_nonzero(kernels, axis=within).max() < 2 or is_uniform(abs(kernels[kernels != 0])):
        return False
    close = _TOLERANCE * abs(kernels).max(within)
    for axis in axes:
        flipped = np.flip(kernels, axis)
        gap = np.minimum(abs(kernels - flipped).max(within), abs(kernels + flipped).max(within))
        if (gap > close).any():
            return False
    return True


def is_filter_bank(array: np.ndarray) -> bool:
    """Whether a matrix is a row of overlapping bumps, one after another, as mel filters are."""
    matrix = array.squeeze()
    if matrix.ndim != 2 or min(matrix.shape) < 2 or max(matrix.shape) < 8:
        return False
    if (matrix[:_LINES, :64] < 0).any() or 2 * np.count_nonzero(matrix) > 1.2 * matrix.size:
        return False
    for bumps in (matrix, matrix.T):
        bumps = bumps[bumps.any(1)]
        if len(bumps) < 2 or np.count_nonzero(bumps, axis=1).max() < 2 or bumps.min() < 0:
            continue
        peaks, slopes = bumps.argmax(1), np.diff(bumps)
        rising = np.arange(slopes.shape[1]) < peaks[:, None]
        in_order = (np.diff(peaks) >= 0).all() and peaks[0] < peaks[-1]
        if in_order and (np.where(rising, slopes, -slopes) >= 0).all():
            return True
    return False


def is_repetitive(array: np.ndarray) -> bool:
    """Whether a few numbers come again and again, as those of anchors and strides do."""
    distinct = len(np.unique(array.flat[:4096]))
    is_vector = array.size in array.shape  # a long one in half precision repeats itself too
    return 2 * distinct <= min(array.size, 16 if is_vector else 4096)


def _lines(array: np.ndarray, shortest: int) -> Iterator[np.ndarray]:
    """For each axis that is long enough, a few of the lines along it, spread over the array."""
    for axis in np.flatnonzero(np.array(array.shape) >= shortest):
        moved = np.moveaxis(array, axis, -1)[None]
        count = array.size // moved.shape[-1]
        picks = np.linspace(0, count - 1, min(count, _LINES), dtype=int)
        lines = moved[np.unravel_index(picks, moved.shape[:-1])].astype(float)
        if np.isfinite(lines).all():
            yield lines


def _is_straight(line: np.ndarray) -> bool:
    straight = np.linspace(line[0], line[-1], len(line))
    return bool(abs(line - straight).max() <= _TOLERANCE * abs(line[-1] - line[0]))


def _is_mirrored(line: np.ndarray) -> bool:
    """Whether a line is even or odd about its middle. A periodic window has one element more."""
    for part in (line, line[1:]):
        left, right = part[: len(part) // 2], part[::-1][: len(part) // 2]
        gap = min(abs(left - right).max(), abs(left + right).max())
        is_close = gap < 3 * _TOLERANCE * (spread := np.ptp(left))
        if is_close and np.count_nonzero(abs(left - np.median(left)) > 0.01 * spread) >= 3:
            return True
    return False


def _is_predictable(line: np.ndarray) -> bool | None:
    """Whether each element is a fixed mix of those before it; None if the line is too short to say.

    That holds for sums of sinusoids, polynomials and exponentials, and nearly so for any smooth
    curve. The line's windows then make a matrix that lacks full rank.
    """
    line = np.trim_zeros(line)
    line = line[max(0, len(line) // 2 - 256) :][:512]
    line = line - np.median(line)
    if np.count_nonzero(abs(line) > 0.01 * abs(line).max()) < 2 * _ORDER:
        return None
    windows = np.lib.stride_tricks.sliding_window_view(line, _ORDER)
    strengths = np.linalg.svd(windows, compute_uv=False)
    return bool(len(windows) >= _ORDER and strengths[-1] < _TOLERANCE * strengths[0])
