"""What a fitted estimator shows of its run."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from html import escape
from typing import Any, Self

import onnx
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from onnxcustom.adapters import saving
from onnxcustom.bundle import exporting
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.rows import Arrays
from onnxcustom.estimators.exporting import described, export
from onnxcustom.fitting.run import Record, Run
from onnxcustom.fitting.trainer import Trainer
from onnxcustom.models.encoder_decoder import join_again
from onnxcustom.printing import InFull


class ResultsMixin:
    """The fitted attributes. They are views of the run, so they cannot fall out of step with it."""

    _trainer: Trainer
    _params: Callable[[], dict[str, Any]]

    def to_onnx(self, adapters: str = "auto") -> onnx.ModelProto:
        """Return the inference model with the trained weights.

        A model that you gave comes back with the same nodes, names, opsets and metadata.

        Parameters
        ----------
        adapters : {"auto", "merged", "branch", "inputs"}, default="auto"
            What becomes of the updates of `LoRA`. They are added to their matrices; or run in a
            branch beside them; or run in a branch whose factors are optional inputs, so that a
            session can switch between fits. "auto" merges into float matrices, and branches
            beside quantized ones.
        """
        return self._described().to_onnx(adapters)

    def export(
        self, path: str | os.PathLike[str], adapters: str = "auto", *, interface: str = "auto"
    ) -> None:
        """Write the trained model to the disk, whole or not at all.

        Parameters
        ----------
        path : path
            One that ends in ``.onnx`` gets one file, with ``<name>.data`` beside it if the model
            is over 2 GiB. Any other is a folder, which gets the model with the tokenizer and the
            configuration that it came with, laid out as they were. Its other files stay. A file
            in the place of a folder's own model has that folder's configuration rewritten too.
        adapters : str, default="auto"
            As for `to_onnx`.
        interface : {"auto", "source", "full"}, default="auto"
            "source" has the inputs and outputs that the model came with, so that its servers need
            no change. "full" is `to_onnx`: `Images` takes raw images, and `Head` gives labels and
            probabilities. "auto" is "source" into a folder, if the model came with a configuration.

        Raises
        ------
        FileExistsError
            Before anything is written, if a file would be replaced that is another model's or
            another program's, or that another model reads too; or if a file would lie beside a
            configuration with other labels.
        """
        export(
            self._require_fit(), self._params(), exporting.destination(path), adapters, interface
        )

    def _described(self) -> Run:
        return described(self._require_fit(), self._params())

    def _as_bundle(self) -> Bundle:
        """Return what it stands for where a model is wanted: its export as a folder."""
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(
                f"the {type(self).__name__} that is given as a model is not fitted. A search "
                "resets those in its grid: list their to_onnx(), or wrap each in FrozenEstimator."
            )
        run, names = self._described(), ("path", "data_path", "companions", "classes", "source")
        if run.bundle.graphs:
            return join_again(run.bundle, run.learned)
        beside: Any = {name: getattr(run.bundle, name) for name in names}
        return replace(Bundle.load(run.to_onnx()), **beside)

    def save_adapter(self, path: str | os.PathLike[str]) -> None:
        """Write only what `LoRA` has learned, with any new head, whole or not at all.

        Parameters
        ----------
        path : path
            A folder gets PEFT's format, which PEFT and ``LoRA(model, adapter=path)`` load. That
            needs ``safetensors``. A file that ends in ``.onnx_adapter`` is for onnxruntime, to be
            used with ``to_onnx(adapters="inputs")``.
        """
        run = self._require_fit()
        saving.save(run.bundle, run.learned, exporting.destination(path))

    def set_weights(self, weights: Mapping[str, Any]) -> Self:
        """Replace trained weights, without compiling again. If it raises, nothing has changed.

        Predictions, ``partial_fit`` and a warm start go on from them, and the optimizer keeps its
        state. A weight's average, and the start that `Proximal` pulls it to, become the new value.

        Parameters
        ----------
        weights : dict of arrays
            Some or all of `weights_`, finite and in the same shapes. They are copied. To have a
            fitted estimator without training, fit it with ``max_iter=0``.

        Returns
        -------
        self
        """
        self._require_fit()
        self._trainer.set_weights(weights)
        return self

    def _require_fit(self) -> Run:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self._trainer.run

    def __sklearn_is_fitted__(self) -> bool:
        return "_trainer" in vars(self)

    @property
    def _task(self) -> Any:
        return self._require_fit().task.plain

    @property
    def settings_(self) -> dict[str, Any]:
        """What each parameter that may be "auto" was in the last call. They repeat that call."""
        self._require_fit()
        return deepcopy(self._trainer.chosen)

    def _html_repr(self) -> str:
        """Add the settings to the notebook view, where scikit-learn would cut them short."""
        view: str = super()._html_repr()  # type: ignore[misc]
        if not hasattr(self, "settings_"):
            return view
        lines = "\n".join(f"{name}={InFull(value)}" for name, value in self.settings_.items())
        return f"{view}<details><summary>settings_</summary><pre>{escape(lines)}</pre></details>"

    @property
    def weights_(self) -> Arrays:
        """Copies of the trained weights, or of their averages, under the model's own names."""
        run = self._require_fit()
        return {name: run.learned[name].copy() for name in run.weights}

    @property
    def raw_weights_(self) -> Arrays:
        """`weights_` before averaging: those that training goes on from."""
        run = self._require_fit()
        return {name: run.raw[name].copy() for name in run.weights}

    @property
    def history_(self) -> list[Record]:
        """A dict for each epoch, which ``pandas.DataFrame`` takes."""
        return [dict(record) for record in self._require_fit().history]

    @property
    def start_(self) -> Record | None:
        """With early stopping or ``scoring``, the validation before the last fit's first epoch."""
        start = self._require_fit().start
        return None if start is None else dict(start)

    @property
    def best_epoch_(self) -> int | None:
        """The epoch that early stopping has restored, which may be that of `start_`."""
        return self._require_fit().best_epoch

    @property
    def loss_curve_(self) -> list[float]:
        """The mean of the objective over each epoch's steps."""
        return [record["loss"] for record in self._require_fit().history]

    @property
    def n_iter_(self) -> int:
        """The number of epochs behind the weights."""
        return len(self._require_fit().history)
