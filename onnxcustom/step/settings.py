"""An estimator's parameters, checked and turned into components."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from onnxcustom.compiler.pipeline import Mode, Target
from onnxcustom.configurable import snapshot_of
from onnxcustom.step.parameters import GUARD, TABLE, is_lbfgs, read

ALL_ROWS = 2**31
"""What ``batch_size=None`` stands for."""
_PER_CALL = frozenset(name for name, row in TABLE.items() if not row.recompiles)
OF_THE_MODEL = [name for name, row in TABLE.items() if row.builds_model]


class Settings(SimpleNamespace):
    """How to train: each parameter that shapes the step, as its row of the table reads it."""

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> Settings:
        """Check the parameters, and take private copies. An "auto" becomes its stand-in."""
        if is_lbfgs(params["optimizer"]) and params["learning_rate"] is None:
            params = {**params, "learning_rate": 0}
        settings = cls(**{k: read(k, params[k]) for k in TABLE if k not in _PER_CALL})
        settings.batch_size = int(settings.batch_size or ALL_ROWS)
        return settings

    def replace(self, **changes: Any) -> Settings:
        return Settings(**vars(self) | changes)

    @property
    def lbfgs(self) -> bool:
        """Whether there is no step, so that the learning rate is not used."""
        return is_lbfgs(self.optimizer)

    @property
    def stops_early(self) -> bool:
        return self.early_stopping is True

    @property
    def guard(self) -> bool:
        return bool(self.early_stopping == GUARD)

    @property
    def restores(self) -> bool:
        """Whether validation decides which epoch's weights a fit ends with."""
        return bool(self.early_stopping)

    @property
    def spans_fit(self) -> bool:
        """Whether a schedule has to know how many updates the fit takes."""
        return any(schedule.spans_fit for schedule in self.learning_rate.values())

    def target(self, mode: Mode = "inference", batch_size: int = 1) -> Target:
        """Say what to compile for. Only training has a lower precision, or recomputes anything."""
        mixed = self.precision == "mixed" and mode == "training"
        again = self.recompute and mode == "training"
        int8 = self.precision == "int8" and mode == "training"
        return Target(self.device, self.n_threads, mode, mixed, batch_size, again, int8=int8)


def target_of(params: Mapping[str, Any]) -> Target:
    """Say where to predict. The parameters may have been set since the fit."""
    return Target(read("device", params["device"]), read("n_threads", params["n_threads"]))


def check_per_call(params: Mapping[str, Any]) -> None:
    """Check the parameters that are not in `Settings`."""
    for name in _PER_CALL:
        read(name, params[name])


def step_snapshot(params: Mapping[str, Any]) -> Any:
    """Return a snapshot of the parameters that force the step to be compiled again."""
    return snapshot_of({name: value for name, value in params.items() if name not in _PER_CALL})


def model_snapshot(params: Mapping[str, Any]) -> Any:
    """Return a snapshot of the parameters that the model is made from."""
    return snapshot_of([params[name] for name in OF_THE_MODEL])
