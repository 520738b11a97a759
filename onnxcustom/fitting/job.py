"""What the defaults go by: the roles of the trained weights, and the size of a model and a row."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxcustom.analysis.choice import Choice
from onnxcustom.analysis.constants import X_STD
from onnxcustom.bundle.bundle import Bundle, factors
from onnxcustom.data.rows import BATCH, Field, Rows
from onnxcustom.fitting.run import Run
from onnxcustom.graph.builder import Node, nodes_of
from onnxcustom.graph.cost import elements
from onnxcustom.graph.traits import CARRIERS, MATRIX_PRODUCTS, PRODUCTS
from onnxcustom.graph.types import Symbol
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Objective
from onnxcustom.step.preconditioning import sampled
from onnxcustom.step.reducer import Reducer
from onnxcustom.training import Huber, LogLoss, Poisson, SquaredError

NEW, ADAPTER, PRETRAINED = "new", "adapter", "pretrained"
_HEAD, _FACTORS = "head.*", "*.lora_*"
_LEAST_ROWS, _MISFIT_ROWS = 10, 128
_SMOOTH = (Huber, LogLoss, Poisson, SquaredError)


@dataclass(frozen=True)
class Job:
    """A model, the weights of it that are to be trained, and the kind of its rows."""

    roles: frozenset[str]
    """Those of the trained weights."""
    patterns: dict[str, str]
    """The role that each pattern of weights stands for. The last is ``"*"``."""
    starts_anew: bool
    """Whether the last layer is random, so that the model cannot get worse."""
    size: int
    features: int
    """The numbers in a row of X."""
    row_bytes: int
    """The activations of the longest row."""
    is_table: bool
    is_dense_table: bool
    """With one fixed-size result for each row, too."""
    is_new: bool
    """Whether all of it has just been drawn at random."""
    is_standardized: bool
    is_linear: bool
    is_smooth: bool
    """Whether the loss is one that L-BFGS converges on."""
    is_language_model: bool
    is_vision_transformer: bool
    trains_only_a_head: bool
    """On a trunk whose results are computed once."""
    compares_rows: bool
    name: str | None = None
    """That of a task with defaults of its own."""


class Misfit(NamedTuple):
    """A model's errors on the rows, over those of a guess. The defaults are for "not known"."""

    mean: float = 0
    typical: float = 1
    """That which two rows in five exceed. Some wrong labels raise the mean, but not this."""

    @property
    def is_lost(self) -> bool:
        """Whether it knows nothing of these rows."""
        return self.mean > 0.95 and self.typical > 0.6


def misfit_of(run: Run, rows: Rows, loss_of: Callable[[Rows], float], reducer: Reducer) -> Misfit:
    """Measure the log loss over that of even odds, or the error over the spread of y."""
    picks = sampled(rows, _MISFIT_ROWS)
    if (baseline := run.task.plain.baseline(run.bundle, rows.select(picks))) is None:
        return Misfit()
    guess, power = baseline
    own = [loss_of(rows.select(pick)) / (guess or math.inf) for pick in picks[:, None]]
    ratios = np.concatenate(reducer.gather(own))
    mean, typical = (float(x**power) for x in (np.mean(ratios), np.quantile(ratios, 0.6)))
    return Misfit(mean, typical) if len(ratios) >= _LEAST_ROWS else Misfit(0, min(typical, 1))


def job_of(objective: Objective, choice: Choice, rows: Rows, task: Any, new: frozenset[str]) -> Job:
    """Measure a job. `new` names the weights that were drawn at random for it."""
    bundle, predictions = objective.network.bundle, [t.prediction for t in objective.terms.values()]
    roles = {name: _role(name, bundle, new) for name in choice.weights}
    trained = frozenset(roles[name] for name in choice.names)
    fields = objective.network.fields.values()
    is_table = not rows.ragged and all(_is_tabular(*field) for field in fields)
    is_by_row = all(
        x.shape[:1] == (BATCH,) and all(isinstance(n, int) for n in x.shape[1:])
        for x in predictions
    )
    nodes = nodes_of(choice.outputs)
    layers = [node for node in nodes if node.kind in PRODUCTS or node.bodies]
    is_one_layer = len(layers) == 1 and layers[0].kind in MATRIX_PRODUCTS
    return Job(
        roles=trained,
        patterns=_patterns(roles, choice),
        starts_anew=bool(new),
        size=sum(choice.sizes.values()),
        features=sum(math.prod(n for n in f.shape if isinstance(n, int)) for f in fields),
        row_bytes=_row_bytes(objective, rows),
        is_table=is_table,
        is_dense_table=is_table and is_by_row and not rows.sparse_keys,
        is_new=new >= bundle.arrays.keys(),
        is_standardized=X_STD in bundle.arrays,
        is_linear=is_table and is_by_row and is_one_layer and not bundle.adapted,
        is_smooth=isinstance(task.loss, _SMOOTH),
        is_vision_transformer=any(len(field.shape) > 2 for field in fields)
        and any(map(_is_attention, nodes)),
        is_language_model=task.is_generative,
        trains_only_a_head=trained == {NEW} and is_by_row and not bundle.augment,
        compares_rows=objective.compares_rows,
        name=task.job,
    )


def _role(name: str, bundle: Bundle, new: frozenset[str]) -> str:
    """Name a weight's role. A last layer that has learned before moves as an adapter does."""
    if name in new:
        return NEW
    is_last = name in bundle.widened or name in bundle.head.get("names", ())
    return ADAPTER if is_last or name.endswith(factors("")) else PRETRAINED


def _patterns(roles: dict[str, str], choice: Choice) -> dict[str, str]:
    """Name the weights of each trained role by a pattern, if one finds them and no others."""
    present = [r for r in (NEW, ADAPTER, PRETRAINED) if any(roles[k] == r for k in choice.names)]
    *first, last = present or [PRETRAINED]
    patterns = {}
    for role in first:
        left = [name for name in choice.names if roles[name] == role]
        for pattern in (_HEAD, _FACTORS):
            found = {name for name in choice.names if choice.weights[name].matches(pattern)}
            if found and found <= {*left}:
                patterns[pattern], left = role, [name for name in left if name not in found]
        patterns |= dict.fromkeys(left, role)
    return patterns | {"*": last}


def _is_attention(node: Node) -> bool:
    """Tell a softmax of each position against each other, or a node that fuses one."""
    shape = (node.op_type == "Softmax" and node.output.type.shape) or ()
    is_square = len(shape) > 2 and (shape[-1] == shape[-2] or not isinstance(shape[-1], int))
    return is_square or node.op_type.endswith("Attention")


def _is_tabular(dtype: str, shape: tuple[int | str, ...]) -> bool:
    """Tell whether a field is a table's. Several integers are tokens; one is a category."""
    is_one = all(n == 1 for n in shape)
    return is_one or (len(shape) == 1 and np.dtype(dtype).kind == "f")


def _row_bytes(objective: Objective, rows: Rows) -> int:
    """Add up the forward pass, taking every size that varies for the length of the longest row."""
    lengths = rows.lengths()
    longest = 1 if lengths is None else int(lengths.max())
    results = objective.function.outputs
    if rows.has_signals:  # frames are far fewer than samples, so their number has to be inferred
        fixed = {k: Field(rows.fields[k].dtype, c.shape[1:]) for k, c in rows.ragged.items()}
        results = Network(objective.network.bundle, {**rows.fields, **fixed}, rows).graph.outputs
        longest = 1
    nodes = nodes_of(results.values())
    values = [y for node in nodes if node.kind not in CARRIERS for y in node.outputs]
    values = [y for y in values if y.type.is_float and y.type.shape is not None]
    symbols = {name for y in values for n in y.shape if isinstance(n, Symbol) for name in n.factors}
    one, none = (dict.fromkeys(symbols, longest) | {str(BATCH): count} for count in (1, 0))
    return sum((elements(y, one) - elements(y, none)) * y.dtype.itemsize for y in values)
