"""What a run has decided about its tensors. Neither training nor a later release changes that."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from onnxcustom.analysis.weights import Patterns, Weight
from onnxcustom.bundle.bundle import factors
from onnxcustom.exceptions import CheckpointError


@dataclass(frozen=True)
class Verdicts:
    """Plain data, which is stored with the run. A tensor is judged once, when it is first met."""

    reasons: dict[str, str] = field(default_factory=dict)
    """The `Weight.reason` of each tensor that has been judged."""
    padding: dict[str, int] = field(default_factory=dict)
    """The padding row of each table that has one."""
    only_under: str | None = None
    """Set if only the trained weights are known. No other joins them while the patterns are these.

    It is their `patterns_text`; or empty, for whichever patterns come next.
    """

    @classmethod
    def of_trained(cls, weights: Iterable[str], patterns: str = "") -> Verdicts:
        """Infer the verdicts of a run that was stored without any, from what it has trained."""
        reasons = dict.fromkeys(weights, "")
        return cls(reasons, only_under=patterns if reasons else None)

    @classmethod
    def read(cls, plain: Any) -> Verdicts:
        """Rebuild verdicts from their ``vars``, which come from a file."""
        try:
            reasons, padding, only_under = (plain[field.name] for field in fields(cls))
            texts = [*reasons, *reasons.values(), *padding, only_under or ""]
            if all(isinstance(x, str) for x in texts) and {*map(type, padding.values())} <= {int}:
                return cls(reasons, padding, only_under)
        except (TypeError, LookupError, AttributeError):
            pass
        raise CheckpointError("the stored record of which tensors are weights is damaged.")

    def applied(self, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        """Overrule today's judgement of the tensors that have been judged before.

        All adapters are judged at the start, so one that is unknown comes from a later release.
        """
        is_whole = self.reasons and self.only_under is None
        late = [name for name in weights if is_whole and name.endswith(factors(""))]
        reasons = dict.fromkeys(late, "an adapter that the run began without") | self.reasons
        return {k: replace(w, reason=reasons.get(k, w.reason)) for k, w in weights.items()}

    def excludes_others(self, patterns: str, chosen: Sequence[Weight]) -> bool:
        """Tell whether the run goes on with its trained weights alone, out of these.

        Every release took a float layer's matrix for a weight. If one is new to the run, the user
        has chosen anew.
        """
        is_widened = any(w.is_plain_matrix and w.name not in self.reasons for w in chosen)
        return self.only_under in ("", patterns) and not is_widened

    def extended(
        self, weights: Mapping[str, Weight], padding: Mapping[str, int], stored: Iterable[str]
    ) -> Verdicts:
        """Add the verdicts on the tensors that are met for the first time."""
        reasons = {name: "" for name in stored if name.endswith(factors(""))}
        reasons |= {name: weight.reason for name, weight in weights.items()}
        new = {name: row for name, row in padding.items() if name not in self.reasons}
        return Verdicts(reasons | self.reasons, new | self.padding)


def patterns_text(trainable: Patterns, frozen: Patterns) -> str:
    """Write the two settings as a text that is equal for equal patterns."""
    listed = ([x] if isinstance(x, str) else x for x in (trainable, frozen))
    return repr([None if x is None else sorted(map(str, x)) for x in listed])
