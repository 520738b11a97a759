"""Which tensors stand where weights do, but were computed for the pre- or post-processing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from onnxcustom.analysis import constants, structure
from onnxcustom.analysis.roles import LAYERS, PARAMETERS, SCALING, Role, Use
from onnxcustom.analysis.uses import Uses
from onnxcustom.graph.builder import Node
from onnxcustom.graph.traits import ARITHMETIC, CARRIERS, LOOKUPS, SCALINGS

_PICKS = "a matrix that only selects"
_SMALL = 64
"""The most values that anyone types into a matrix."""


def find_computed(
    uses: Uses, candidates: Mapping[Use, Role], *, has_fixed_layers: bool
) -> dict[Use, str]:
    """The uses at which a tensor is no weight, each with what it is instead.

    Waves and filter banks are told by their numbers alone. Simpler patterns are also those of a
    model that was written by hand, so they only count beside a layer that lacks them. A
    quantized layer, which `has_fixed_layers` tells of, is enough for a selection.
    """
    found = {use: reason for use in candidates if (reason := _by_numbers(use))}
    matrices = [use for use in candidates if use not in found and _is_matrix(use)]
    has_noise = any(_is_noise(use.array) for use in matrices)
    simple = {use: why for use in matrices if (why := _simple_matrix(uses, use, has_noise))}
    rest = (use.array for use in matrices if use not in simple)
    has_layers = any(_is_noise(array) or _is_new(array) for array in rest)
    found |= {
        u: why for u, why in simple.items() if has_layers or (has_fixed_layers and why == _PICKS)
    }
    layers = {use.node for use in matrices if use not in found}
    fixed_layers = {use.node for use in found if _is_matrix(use)} - layers
    for use in candidates:
        added_to = [uses.maker(x) for x in uses.fed(use.node) if use.node.kind == "Add"]
        is_bias = use not in found and not fixed_layers.isdisjoint([use.node, *added_to])
        if is_bias and not _is_noise(use.array):
            found[use] = "the bias of a fixed layer"
    if has_layers:
        elementwise = [
            u for u in candidates if u.node.kind in (*ARITHMETIC, "Concat") and u not in found
        ]
        found |= _Surroundings(uses, layers, candidates).computed(elementwise)
    return found


def _is_matrix(use: Use) -> bool:
    """Whether a tensor is what a layer multiplies by, or looks rows up in."""
    node = use.node
    if node.op_type not in PARAMETERS or node.op_type.endswith(("Normalization", "PRelu")):
        return node.kind in LOOKUPS
    return any(node.optional(position) is use.carried for position in PARAMETERS[node.op_type][0])


def _is_new(array: np.ndarray) -> bool:
    """Whether an array is as weights may be before any training."""
    return structure.is_uniform(array) or structure.is_identity(array)


def _is_noise(array: np.ndarray) -> bool:
    return not (structure.is_round(array) or _is_new(array) or structure.is_ramp(array))


def _by_numbers(use: Use) -> str | None:
    if use.node.op_type.endswith("Normalization"):
        return None
    if structure.is_filter_bank(use.array):
        return "a bank of filters"
    if structure.is_smooth(use.array):
        is_curve = use.array.size in use.array.shape
        return "a window, a filter or a smooth curve" if is_curve else "a basis of waves or curves"
    return None


def _simple_matrix(uses: Uses, use: Use, has_noise: bool) -> str | None:
    array, node = use.array, use.node
    if node.kind not in LAYERS or not (fed := uses.fed(node)):
        return None
    if structure.is_selection(array) and not _starts_as_identity(uses, use):
        return _PICKS
    if _is_new(array):
        return None
    if structure.is_diagonal(array):
        return SCALING
    if array.size in array.shape and structure.is_ramp(array):
        maker = uses.maker(fed[0])
        if array.size >= 8 or (maker is not None and maker.kind == "Softmax"):
            return "the indices of bins"
    if "Conv" in node.op_type and structure.is_symmetric_kernel(array):
        return "a symmetric filter"
    if has_noise and array.size <= _SMALL and fed[0] in uses.raw and structure.is_round(array):
        return "round numbers before the first layer"
    return None


def _starts_as_identity(uses: Uses, use: Use) -> bool:
    """Whether a selection is how a new layer starts. A bare matrix that drops columns is not."""
    array, node = use.array, use.node
    if not structure.is_identity(array):
        return "Conv" in node.op_type and array.shape[1] == 1  # a depthwise Dirac kernel
    adders = (n for n in uses.readers.get(node.output, ()) if n.kind == "Add")
    has_bias = len(node.inputs) > 2 or any(len(uses.fed(n)) == 1 for n in adders)
    return has_bias or array.ndim > 2 or array.shape[0] == array.shape[1]


class _Surroundings:
    """Judges what is added, multiplied or joined on, by where it lies among the learned layers."""

    def __init__(self, uses: Uses, layers: set[Node], roles: Mapping[Use, Role]) -> None:
        self.uses, self.layers, self.roles = uses, layers, roles
        self.after_layers, self.before_layers = uses.after(layers), uses.before(layers)
        self.with_bias = {u.node for u in roles if u.node in layers and not _is_matrix(u)}

    def computed(self, candidates: Sequence[Use]) -> dict[Use, str]:
        candidates = [use for use in candidates if not self._belongs_to_a_layer(use)]
        # What is both first and last has no layer to scale for: it is all that its path learns.
        candidates = [u for u in candidates if not (self._is_first(u) and self._is_last(u))]
        found = {use: reason for use in candidates if (reason := self._reason(use))}
        # The shift that goes with a fixed scale is fixed too, whatever its numbers.
        scalings = {use.node for use, reason in found.items() if reason == SCALING}
        for use in candidates:
            beside = {value.node for value in use.node.inputs}
            beside.update(self.uses.readers.get(use.node.output, ()))
            if use not in found and self._is_at_an_end(use) and not beside.isdisjoint(scalings):
                found[use] = SCALING
        return found

    def _belongs_to_a_layer(self, use: Use) -> bool:
        """Whether a tensor is a layer's bias, or the gain or shift of a spelt-out normalization."""
        node, fed = use.node, self.uses.fed(use.node)
        if not fed or node.kind == "Concat":
            return False
        maker = self.uses.maker(fed[0])
        if node.kind == "Add" and maker in self.layers and maker not in self.with_bias:
            return use.array.size in use.array.shape or not structure.is_ramp(use.array)
        if node.kind == "Add" and maker is not None and maker.kind == "Add":
            terms = [self.uses.maker(x) for x in maker.inputs]  # as in a recurrent cell
            if self.layers.issuperset(terms):
                return True
        maker = self.uses.maker(fed[0], (*CARRIERS, "Mul") if node.kind == "Add" else CARRIERS)
        if maker is None or use.array.size not in use.array.shape:
            return False
        if maker.kind in SCALINGS and len(set(self.uses.fed(maker))) == 2:
            spreads = (self.uses.maker(x) for x in maker.inputs)
            return any(n and n.kind in ("Sqrt", "Reciprocal", "Div", "Pow") for n in spreads)
        return maker.op_type.endswith("Normalization")

    def _is_first(self, use: Use) -> bool:
        return use.node.output not in self.after_layers

    def _is_last(self, use: Use) -> bool:
        """Whether the result is an output, but for rearranging and for more such scalings."""
        through = (*CARRIERS, "Clip", "Concat", "Slice")
        pending = [use.node]
        while pending:
            readers = self.uses.next_readers(pending.pop().output, through)
            if any(n.kind not in ARITHMETIC or len(self.uses.fed(n)) > 1 for n in readers):
                return False
            pending += readers
        return use.node.output not in self.before_layers

    def _is_at_an_end(self, use: Use) -> bool:
        return use.node.kind in ARITHMETIC and (self._is_first(use) or self._is_last(use))

    def _reason(self, use: Use) -> str | None:
        array, node = use.array, use.node
        is_uniform = structure.is_uniform(array)
        if array.size == 1:
            return SCALING if self._may_be_fixed(use) and self._is_at_an_end(use) else None
        if is_uniform and array.flat[0] in (0, 1):
            return None
        if self._is_at_an_end(use) and (is_uniform or self._changes_units(use)):
            return SCALING
        if is_uniform:
            return None
        if structure.is_ramp(array):
            return "indices or a grid"
        if node.output not in self.before_layers and structure.is_repetitive(array):
            return "anchors, strides or a grid"
        if structure.is_round(array):
            return SCALING if self._is_at_an_end(use) else "round numbers"
        return None

    def _may_be_fixed(self, use: Use) -> bool:
        """Whether a lone number could be part of a scaling, as the 1 is in ``4 * sigmoid + 1``."""
        if self.roles[use] is Role.AFFINE or constants.is_statistic(use.name):
            return True
        is_typed = use.array.item() != 0 and structure.is_round(use.array)
        is_scaled = any(x.made_by("Div", "Mul", "Sigmoid", "Tanh") for x in self.uses.fed(use.node))
        return is_typed and is_scaled and not constants.is_attribute(use.name)

    def _changes_units(self, use: Use) -> bool:
        """Whether a tensor at an end of the model is a mean or a spread of the data.

        Those look like noise, but a learned gain stays near 1, and a learned shift near 0.
        """
        array, kind = use.array, use.node.kind
        if constants.is_statistic(use.name):
            return True
        if kind in ("Sub", "Div") and self._is_first(use):
            return use.carried is use.node.inputs[1]
        typical = np.median(abs(array))
        if kind in SCALINGS:
            is_far = not 1 / 4 < typical < 4 or array.max() > 10 * array.min()
            return bool(array.min() > 0 and is_far)
        return bool(typical > 4)
