"""The loss of connectionist temporal classification (Graves et al., 2006), in standard operators.

A transcript of L labels has 2 L + 1 states: its labels, with a blank round each. Tensors of states
are ``[frames, states, rows]``, so that a move between states copies whole runs of memory.
"""

from __future__ import annotations

import numpy as np

from onnxcustom.graph import Value, constant, op
from onnxcustom.graph.control import scan
from onnxcustom.graph.custom_gradient import with_gradient
from onnxcustom.graph.tensors import arange, assume, cast, mask, size, total, transpose, vector

PADDING = -1
_NEVER = -1e30
"""The log of a probability of zero. An infinity would make NaN of a difference."""


def ctc_loss(logits: Value, labels: Value, frames: Value, blank: int) -> Value:
    """Compute minus the log likelihood of each row's labels, over their number, as PyTorch does.

    `logits` are ``[rows, frames, classes]``, `labels` end in `PADDING`, and `frames` counts the
    frames that each row has of its own. They must be enough for its labels.
    """
    counts = total(cast(labels > PADDING, np.int64), [1])
    classes = _classes_of_states(labels, blank)
    wanted = op.Expand(op.Unsqueeze(classes, [1]), vector(1, size(logits, 1), 1))
    scores = op.GatherElements(op.LogSoftmax(logits, axis=2), wanted, axis=2)
    scores = transpose(assume(scores, (*logits.shape[:2], classes.shape[1])), [1, 2, 0])

    states = op.Unsqueeze(arange(size(classes, 1)), [1])
    end = _log(op.Equal(states, 2 * counts), scores)
    is_own = mask(op.Unsqueeze(arange(size(logits, 1)), [1, 2]) < frames, scores)
    # After its own frames a row stays in its last blank, at no cost.
    scores = assume(scores * is_own + end * (1 - is_own), scores.shape)
    classes = transpose(classes, [1, 0])

    before = _sweep(scores, _log(op.Equal(states, 0 * counts), scores), classes, 1)
    is_final = op.Equal(states, 2 * counts) | op.Equal(states, 2 * counts - 1)
    last = op.Gather(before, -1) + op.Gather(scores, -1) + _log(is_final, scores)
    losses = assume(-_log_sum(last), logits.shape[:1])
    losses = with_gradient(losses, _backward, scores, before, end, classes)
    return losses / op.Max(cast(counts, losses.dtype), 1)


def _backward(g: Value, scores: Value, before: Value, end: Value, classes: Value) -> list[Value]:
    """Give each state the share of the paths that pass through it at each frame."""
    shares = op.Softmax(before + scores + _sweep(scores, end, classes, -1), axis=1)
    return [assume(-g * shares, scores.shape)]


def _classes_of_states(labels: Value, blank: int) -> Value:
    """Put a blank before each label, and after the last. Padding becomes blanks."""
    labels = op.Unsqueeze(op.Where(labels > PADDING, labels, blank), [2])
    pairs = op.Reshape(op.Concat(0 * labels + blank, labels, axis=2), [0, -1])
    return op.Concat(pairs, op.Gather(pairs, [0], axis=1), axis=1)


def _sweep(scores: Value, start: Value, classes: Value, direction: int) -> Value:
    """Sum the paths that arrive at each state and frame, from the first frame or from the last."""
    count = size(classes, 0)
    # A path stays, moves on, or skips the blank between two labels that differ.
    sources = arange(count) - constant(direction * np.arange(3)[:, None], np.int64)
    places = op.Min(op.Max(sources, 0), count - 1)
    differs = op.Not(op.Equal(op.Gather(classes, places), classes))
    is_near = constant(np.array([True, True, False]).reshape(3, 1, 1))
    moves = _log(op.Unsqueeze(op.Equal(sources, places), [2]) & (is_near | differs), scores)

    def step(paths: Value, score: Value) -> list[Value]:
        arrived = assume(_log_sum(op.Gather(paths, places) + moves), paths.shape)
        return [arrived + score, arrived]

    ways = [int(direction < 0)]
    start = assume(start, scores.shape[1:])
    return scan(step, [start], [scores], scan_input_directions=ways, scan_output_directions=ways)[1]


def _log(condition: Value, like: Value) -> Value:
    return mask(op.Not(condition), like) * _NEVER


def _log_sum(x: Value) -> Value:
    """Add up probabilities along the first axis. Not every ReduceLogSumExp avoids underflow."""
    most = op.ReduceMax(x, [0], keepdims=0)
    return most + op.Log(total(op.Exp(x - most), [0]))
