"""The estimator for decoders."""

from __future__ import annotations

from copy import copy
from functools import partial
from itertools import islice, takewhile
from numbers import Integral
from typing import Any, ClassVar, Self

from sklearn.utils import check_random_state

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.batches import Stream
from onnxcustom.data.rows import Rows
from onnxcustom.estimators.base import OnnxEstimator, arguments
from onnxcustom.fitting.generation import sample
from onnxcustom.models.recipe import LastLayer
from onnxcustom.processors.text.examples import Examples
from onnxcustom.processors.text.reader import TextReader, Tokens
from onnxcustom.step.network import Network
from onnxcustom.step.parameters import with_parameters
from onnxcustom.step.reducer import Reducer
from onnxcustom.tasks.language import Language
from onnxcustom.training import BaseLearningLoss, TrainingStep
from onnxcustom.training.base import check_number
from onnxcustom.training.names import choose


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

    _adapts_output = False
    _earlier_defaults: ClassVar = OnnxEstimator._earlier_defaults | {"max_iter": 3}
    _earlier_batch_size = 8

    tol: float | None = None

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train for one more epoch, on these rows. The optimizer and the schedule carry on.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        self
        """
        return self._partial_fit(arguments(X, y, sample_weight))

    def training_step(self, X: Any, y: Any = None, *, target: str = "cpu") -> TrainingStep:
        """One whole step as a plain ONNX model. Its target is each next token, or -100."""
        return super().training_step(X, y, target=target)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the mean loss of a token that fit learns. ``exp(-score)`` is the perplexity."""
        with self._scored(X, y, sample_weight) as batches:
            self._configure(self._checked_settings())
            return -self._trainer.loss(self._read_batches(batches))

    def generate(self, prompts: Any, max_new_tokens: int = 64, temperature: float = 0) -> list[str]:
        """Write on from each prompt, until an end token or the model's limit of length.

        Parameters
        ----------
        prompts : list of str, or of conversations
            A string is continued as it is. A conversation gets the assistant's next turn.
        max_new_tokens : int, default=64
            The most tokens in an answer.
        temperature : float, default=0
            0 takes the likeliest token. Otherwise one is drawn, as seeded by ``random_state``.

        Returns
        -------
        list of str
            The new text alone.
        """
        run = self._require_fit()
        check_number("max_new_tokens", max_new_tokens, "[0, inf)", Integral)
        check_number("temperature", temperature, "[0, inf)")
        reader = self._trainer.inputs.text(None)  # max_length is for what is learned
        examples = Examples(reader)
        rows, limit = examples.prompts(prompts), reader.limit
        if long := [i for i, ids in enumerate(rows) if limit and len(ids) >= limit]:
            raise ValueError(
                f"prompt {long[0]} has {len(rows[long[0]])} tokens, which leaves no room for an "
                f"answer: the model takes {limit}."
            )
        generator = self._trainer.sessions.generator(run, self._target())
        choose = partial(sample, temperature=temperature, rng=check_random_state(self.random_state))
        answers = []
        for ids in rows:
            room = min(max_new_tokens, limit - len(ids)) if limit else max_new_tokens
            tokens = islice(generator.tokens(ids, choose, reader, dict(self._constants())), room)
            answers.append(list(takewhile(lambda token: token not in examples.ends, tokens)))
        return [reader.tokenizer.text(ids) for ids in answers]

    def _read_target(self, y: Any) -> Any:
        return y  # completions are tokenized with their prompts

    def _tokenized(self, X: Any, reader: TextReader, y: Any = None) -> Any:
        return X if isinstance(X, Tokens) else Examples(reader).read(X, y)

    def _read_beside(self, X: Any, y: Any) -> Rows:
        return self._read(self._tokenized(X, self._reader(), y))

    def _loss(self) -> BaseLearningLoss:
        loss = choose("loss", "log_loss" if self.loss == "auto" else self.loss, BaseLearningLoss)
        if not loss.takes_labels:
            raise ValueError(f"{loss!r} is no loss for tokens. Leave loss at 'auto'.")
        return copy(loss)

    def _bundle_for(self, *data: Any, **facts: Any) -> Bundle:
        if self.model is None:
            raise ValueError("OnnxLanguageModel needs a model: the folder of an exported decoder.")
        return super()._bundle_for(*data, **facts)

    def _last_layer(self, y: Any, classes: Any, rank: int) -> LastLayer:
        raise ValueError("a language model keeps its own output layer. Pass it without Head.")

    def _new_task(self, network: Network, y: Any, classes: Any) -> Language:
        return Language.of(network, self.output, self._loss())

    def _classes_in(self, stream: Stream[Any] | None, y: Any, reducer: Reducer) -> None:
        return None
