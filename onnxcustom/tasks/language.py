"""Training a decoder to predict each next token."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from onnxcustom.data.rows import Arrays, Rows, target_key
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph import Value
from onnxcustom.processors.reader import Reader
from onnxcustom.processors.text.chat import as_records, list_rows
from onnxcustom.processors.text.examples import ChatProcessor
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Term
from onnxcustom.tasks.base import Task
from onnxcustom.tasks.classification import item_term, label_loss

PRESENT = "present"
"""How the names of the outputs begin that hold the keys and values of the tokens so far."""


@dataclass(frozen=True, eq=False)
class Language(Task):
    head_size: int = 0
    """The last size of the cache, which some files leave open, though their kernels need it."""

    default_loss = "log_loss"
    is_generative = True

    def with_loss(self, loss: Any) -> Self:
        if not (task := super().with_loss(loss)).loss.takes_labels:
            raise ValueError(f"{task.loss!r} is no loss for tokens. Leave loss at 'auto'.")
        return task

    def table_of(self, X: Any) -> Any:
        raise ValueError("OnnxLanguageModel needs a model: the folder of an exported decoder.")

    def fitted(self, network: Network, y: Any, classes: Any) -> Self:
        kinds = network.bundle.config.architectures
        if masked := [kind for kind in kinds if kind.endswith("ForMaskedLM")]:
            raise UnsupportedModelError(
                f"the model is a {masked[0]}, in which each token sees the next one, so it cannot "
                "be trained to predict that. Use a decoder."
            )
        outputs = network.graph.outputs
        names = [name for name in network.outputs(self.output) if not name.startswith(PRESENT)]
        output = network.only_output(names)
        sizes = [x.shape[-1] for k, x in outputs.items() if k.startswith(PRESENT) and x.type.shape]
        head_size = next((n for n in sizes if isinstance(n, int)), 0)
        return replace(self, output=output, head_size=head_size)

    @staticmethod
    def as_rows(X: Any) -> Any:
        return as_records(X)

    def read(self, reader: Reader, X: Any, y: Any = None) -> Rows:
        return reader.read(list_rows(X, "X"), ChatProcessor, y)

    def encode(self, y: Any, rows: Rows) -> Arrays:
        return {}  # the targets are tokens, which were read together with X

    def predictions(self, network: Network) -> dict[str, Value]:
        logits = network.by_row(network.tensor(self.output), self.output)
        if logits.rank != 3 or logits.shape[1] == 1:
            raise UnsupportedModelError(
                f"the model's {self.output!r} is {logits.type}, but a language model is trained on "
                "the logits of every token. Use a decoder that takes a whole text and gives those."
            )
        return {"logits": logits}

    def terms(self, network: Network, data: Mapping[str, Value]) -> dict[str, Term]:
        z = self.predictions(network)["logits"]
        target = network.fitting(data[target_key()], z, z.shape[:-1], self.output)
        return {self.output: item_term(partial(label_loss, self.loss), z, target)}
