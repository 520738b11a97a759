"""The estimator for decoders."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.estimators.base import OnnxEstimator
from onnxcustom.estimators.batches import is_batches, parts
from onnxcustom.estimators.prediction import Predictor
from onnxcustom.fitting.generation import Draft, Generator, sample
from onnxcustom.models.recipe import Recipe
from onnxcustom.processors.text.chat import as_records, list_rows
from onnxcustom.processors.text.examples import ChatProcessor
from onnxcustom.processors.text.preview import Preview
from onnxcustom.processors.text.tokenizing import with_tokenizer
from onnxcustom.step.parameters import with_parameters
from onnxcustom.step.settings import model_snapshot
from onnxcustom.tasks.language import Language
from onnxcustom.training.base import check_number


@with_parameters
class OnnxLanguageModel(OnnxEstimator):
    """Train a decoder on texts, on prompts with their completions, or on conversations.

    The model is one that optimum or onnxruntime-genai exported, in its folder. Its caches,
    positions and flags are filled in. The parameters are those of `OnnxClassifier`, without
    ``class_weight``, and so are the attributes, without ``classes_``. ``tol`` is None by default.
    `LoRA` leaves the output layer alone, unless its ``targets`` name it.

    X and y are one of these. The token that ends a text or a turn is learned with it.

    - Texts, and no y. All of each text is learned.
    - Prompts, with a completion for each in y. Only the completions are learned.
    - Conversations, each a list of dicts with ``"role"`` and ``"content"``. The model's chat
      template is applied, and only the assistant's turns are learned; or, with an answer for each
      in y, only that.
    - Dicts, or a table with such columns: ``"messages"`` and perhaps ``"tools"``, ShareGPT's
      ``"conversations"``, ``"prompt"`` and ``"completion"``, or ``"text"``.

    A special token that is typed in any of them stays text. `preview` shows what is learned.

    Examples
    --------
    >>> import numpy as np, onnx.parser
    >>> from tokenizers import Tokenizer, models, pre_tokenizers
    >>> from onnxcustom import OnnxLanguageModel
    >>> words = Tokenizer(models.WordLevel({"</s>": 0, "one": 1, "two": 2, "three": 3}, "</s>"))
    >>> words.pre_tokenizer = pre_tokenizers.Whitespace()
    >>> bigrams = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 21]>
    ...     bigrams (int64[N,T] input_ids) => (float[N,T,4] logits)
    ...     { logits = Gather(table, input_ids) }''')
    >>> table = onnx.numpy_helper.from_array(np.zeros((4, 4), np.float32), "table")
    >>> bigrams.graph.initializer.extend([table])
    >>> OnnxLanguageModel(bigrams, tokenizer=words).fit(["one two three"]).generate(["one"])
    ['two three']
    """

    task = Language
    tol: float | None = None

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute minus the mean loss of a learned token. ``exp(-score)`` is the perplexity."""
        return super().score(X, y, sample_weight)

    def preview(self, X: Any, y: Any = None) -> list[list[tuple[str, bool]]]:
        """Show what `fit` would learn from these rows. It needs no fit, and runs no model.

        Parameters
        ----------
        X, y
            As in `fit`.

        Returns
        -------
        list of lists of (str, bool)
            Each row's text in pieces, as far as ``max_length`` leaves it, and whether each piece
            is learned. If a conversation takes several sequences, they follow one another. A
            notebook shows the learned pieces underlined and in colour.
        """
        chat = ChatProcessor(self._bundle_to_read(), self.max_length)
        batches = map(parts, X) if is_batches(X := as_records(X), y) else [(X, y, None)]
        rows = [row for X, y, _ in batches for row in chat.examples(X, y)]
        return Preview(rows, chat.reader.tokenizer, chat.reader.limit)

    def _bundle_to_read(self) -> Bundle:
        """Return the fitted model; or else the given one, since no recipe changes its tokens."""
        model: Any = self.model
        if self.__sklearn_is_fitted__() and (
            model is None or self._trainer.origin == model_snapshot(self._params())
        ):
            return self._trainer.run.bundle
        while isinstance(model, Recipe):
            model = getattr(model, "model", None)
        if model is None:
            raise ValueError("OnnxLanguageModel needs a model: the folder of an exported decoder.")
        return with_tokenizer(Bundle.load(model), self.tokenizer)

    def generate(self, prompts: Any, max_new_tokens: int = 64, temperature: float = 0) -> list[str]:
        """Write on from each prompt, until an end token or the model's limit of length.

        Parameters
        ----------
        prompts : list of str, or of conversations
            A string is continued as it is. A conversation gets the assistant's next turn. Rows
            may have any form that `fit` takes; a ``"completion"`` in them is left out.
        max_new_tokens : int, default=64
            The most tokens in an answer.
        temperature : float, default=0
            0 takes the likeliest token. Otherwise one is drawn, as seeded by ``random_state``.

        Returns
        -------
        list of str
            The new text alone.
        """
        model = Predictor(self)
        check_number("max_new_tokens", max_new_tokens, "[0, inf)", Integral)
        check_number("temperature", temperature, "[0, inf)")
        chat = replace(model.reader, max_length=None).get(ChatProcessor)  # that is for training
        prompts = list_rows(prompts, "prompts")
        rows, reader, limit = chat.prompts(prompts), chat.reader, chat.reader.limit
        if long := [i for i, ids in enumerate(rows) if limit and len(ids) >= limit]:
            raise ValueError(
                f"prompt {long[0]} has {len(rows[long[0]])} tokens, which leaves no room for an "
                f"answer: the model takes {limit}."
            )
        run, target = model.run, model.target

        def build() -> Generator:
            lent: dict[str, np.ndarray] = {}
            served = run.to_onnx(external=lent), lent
            return Generator([served], run.task.output, run.task.head_size, target)

        generator = self._trainer.sessions.generator(run, target, build)
        # Each row has a seed of its own, so that its draws do not depend on its batch.
        seeds = check_random_state(self.random_state).randint(2**31 - 1, size=len(rows))
        drafts = [
            Draft(
                list(ids),
                partial(_next_token, chat.stops(prompt), temperature, np.random.RandomState(seed)),
                min(filter(None, [len(ids) + max_new_tokens, limit])),
            )
            for ids, prompt, seed in zip(rows, prompts, seeds)
        ]
        constants = self._trainer.processors.inputs.constants(self.constants)
        generator.write(drafts, constants, reader=reader)
        return [reader.tokenizer.text(draft.ids[len(ids) :]) for ids, draft in zip(rows, drafts)]


def _next_token(
    stops: list[Any], temperature: float, rng: Any, ids: list[int], logits: np.ndarray
) -> int | None:
    token = sample(logits, temperature=temperature, rng=rng)
    return None if token in stops else token
