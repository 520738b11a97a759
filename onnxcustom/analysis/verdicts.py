"""What a run has decided about its tensors. Training does not change that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from onnxcustom.analysis.weights import Weight
from onnxcustom.exceptions import CheckpointError


@dataclass(frozen=True)
class Verdicts:
    """Plain data, which is stored with the run. A tensor is judged once, when it is first met."""

    reasons: dict[str, str] = field(default_factory=dict)
    """The `Weight.reason` of each tensor that has been judged."""
    padding: dict[str, int] = field(default_factory=dict)
    """The padding row of each table that has one."""

    @classmethod
    def read(cls, plain: Any) -> Verdicts:
        """Rebuild verdicts from their ``vars``, which come from a file."""
        try:
            reasons, padding = plain["reasons"], plain["padding"]
            texts = [*reasons, *reasons.values(), *padding]
            if all(isinstance(x, str) for x in texts) and {*map(type, padding.values())} <= {int}:
                return cls(reasons, padding)
        except (TypeError, LookupError, AttributeError):
            pass
        raise CheckpointError("the stored record of which tensors are weights is damaged.")

    def applied(self, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        """Overrule today's judgement of the tensors that have been judged before."""
        return {k: replace(w, reason=self.reasons.get(k, w.reason)) for k, w in weights.items()}

    def extended(self, weights: Mapping[str, Weight], padding: Mapping[str, int]) -> Verdicts:
        """Add the verdicts on the tensors that are met for the first time."""
        reasons = {name: weight.reason for name, weight in weights.items()}
        new = {name: row for name, row in padding.items() if name not in self.reasons}
        return Verdicts(reasons | self.reasons, new | self.padding)
