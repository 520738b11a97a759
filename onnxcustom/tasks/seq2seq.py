"""Training an encoder and a decoder to write a text for each row, and having them write it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.compiler.pipeline import Target
from onnxcustom.data.batches import Batches
from onnxcustom.data.columns import Padded
from onnxcustom.data.labels import IGNORED
from onnxcustom.data.rows import Arrays, Rows, input_key, target_key
from onnxcustom.data.transcripts import read_transcripts
from onnxcustom.fitting.generation import MOST_ROWS, Draft, Generator
from onnxcustom.fitting.run import Run
from onnxcustom.fitting.sessions import SessionCache
from onnxcustom.frontend.pictures import resizing_of
from onnxcustom.frontend.tracing import declared_inputs
from onnxcustom.graph import Value
from onnxcustom.models import encoder_decoder
from onnxcustom.models.encoder_decoder import CONTEXT, LOGITS, TOKENS, Joined
from onnxcustom.models.images import Images
from onnxcustom.models.recipe import Built, Problem, bundle_of, with_innermost
from onnxcustom.processors.reader import Processors, Reader
from onnxcustom.processors.sound.reader import SoundProcessor
from onnxcustom.processors.text.tokenizing import with_tokenizer
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Term
from onnxcustom.stored.pickling import NOT_STORED
from onnxcustom.tasks.base import Task
from onnxcustom.tasks.classification import item_term, label_loss
from onnxcustom.tasks.error_rate import character_accuracy
from onnxcustom.tasks.targets import Targets

_LENGTH = "targets"
"""The symbol for the length of a batch's longest target."""


@dataclass(frozen=True, eq=False)
class Seq2Seq(Task):
    family: str = ""
    """The kind of model, as its configuration calls it."""
    language: str | None = field(default=None, metadata=NOT_STORED)
    tokenizer: Any = field(default=None, metadata=NOT_STORED)

    default_loss = "log_loss"
    is_generative = True

    @property
    def job(self) -> str:
        return "speech" if self.family == "whisper" else "T5" if "t5" in self.family else "seq2seq"

    def configured(self, params: Mapping[str, Any]) -> Self:
        if not isinstance(params["language"], str | None):
            raise ValueError(f"language must be a code such as 'en', not {params['language']!r}.")
        if not (task := self.with_loss(params["loss"])).loss.takes_labels:
            raise ValueError(f"{task.loss!r} is no loss for tokens. Leave loss at 'auto'.")
        return replace(task, language=params["language"], tokenizer=params["tokenizer"])

    def read_target(self, X: Any, y: Any) -> Any:
        return None if y is None else read_transcripts(y)

    def build(self, model: Any, problem: Problem, y: Any, classes: Any) -> Bundle:
        bundle = bundle_of(with_innermost(model, Joined), problem)
        if "pixel_values" in declared_inputs(bundle.structure()) and not resizing_of(bundle):
            bundle = Images(Built(bundle)).build(problem)
        encoder_decoder.check_served(bundle)
        bundle = replace(bundle, frozen=(*bundle.frozen, *_list_buffers(bundle)))
        targets = Targets(with_tokenizer(bundle, self.tokenizer))
        targets.language_token(self.language)  # which checks it
        with warnings.catch_warnings(action="ignore"):  # `read` gives them
            targets.allow(targets.encode(y or []))
        return targets.revised()

    def revised(self, processors: Processors) -> Bundle:
        made = [x for x in processors.made.values() if type(x) is Targets]
        return made[-1].revised() if made else processors.bundle

    def in_full(self, bundle: Bundle, params: Mapping[str, Any]) -> Bundle:
        return Targets(bundle).with_language(params["language"])

    def fitted(self, network: Network, y: Any, classes: Any) -> Self:
        if self.output not in (None, LOGITS):
            raise ValueError(f"an encoder-decoder is trained on its {LOGITS!r}. Leave out output.")
        return replace(self, output=LOGITS, family=_family_of(network.bundle))

    def read(self, reader: Reader, X: Any, y: Any = None) -> Rows:
        """Read X, and beside it the decoder's tokens, which are y's one step later."""
        reader.supplied = (TOKENS,)
        rows, targets = reader.read(X), reader.get(Targets)
        if y is not None and len(y) != len(rows):
            raise ValueError(f"X has {len(rows)} rows, but y has {len(y)}.")
        languages = [targets.language_token(self.language)] * len(rows)
        if y is not None and targets.languages and languages[0] is None:
            languages = [*reader.get(_Listener).detect(rows)]
        texts = [[targets.rules.ends[0]]] * len(rows) if y is None else targets.encode(y)
        ids = [np.array(targets.prompt(token) + text) for token, text in zip(languages, texts)]
        columns = {
            input_key(TOKENS): Padded(
                [row[:-1].astype(reader.types[TOKENS].dtype) for row in ids], _LENGTH
            )
        }
        if y is not None:
            targets.allow(texts)
            columns[target_key()] = Padded([row[1:] for row in ids], _LENGTH, IGNORED)
        return rows | columns

    def encode(self, y: Any, rows: Rows) -> dict[str, Any]:
        return {}  # the targets were read together with X

    def has_loss(self, rows: Rows) -> bool:
        return target_key() in rows.columns

    def check(self, rows: Rows, batch_size: int) -> None:
        if not self.has_loss(rows):
            raise ValueError("fit needs y, with the text to write for each row.")

    def predictions(self, network: Network) -> dict[str, Value]:
        """Give what the decoder reads of the encoder, by the names of its inputs."""
        names = [name for name in network.graph.tensors if name.startswith(CONTEXT)]
        return {k.removeprefix(CONTEXT): network.by_row(network.tensor(k), k) for k in names}

    def terms(self, network: Network, data: Mapping[str, Value]) -> dict[str, Term]:
        z = network.by_row(network.tensor(LOGITS), LOGITS)
        target = network.fitting(data[target_key()], z, z.shape[:-1], LOGITS)
        return {LOGITS: item_term(partial(label_loss, self.loss), z, target)}

    def write(self, model: Any, X: Any) -> list[str]:
        """Write a text for each row of X. `model` is the call's ``Predictor``."""
        targets, sessions, target = model.reader.get(Targets), model.trainer.sessions, model.target
        language = targets.language_token(model.params["language"])
        start, limit = len(targets.prompt(language)), targets.limit
        choose = partial(targets.rules.choose, start=start, limit=limit)
        model.reader.supplied = (TOKENS,)
        X, origins = model.reader.get(SoundProcessor).split(X) or (X, None)
        rows, texts = self.read(model.reader, X), dict[int, str]()
        generator = _generator_of(model.run, sessions, target)
        for part, context in _encoded(model.run, rows, sessions, target, generator):
            tokens = [language] * len(part)
            if targets.languages and language is None:
                tokens = [*_detect(generator, targets, context)]
            drafts = [Draft(targets.prompt(token), choose, limit) for token in tokens]
            generator.write(drafts, {}, context)
            texts |= {
                i: targets.tokenizer.text(x.ids[start:]).strip() for i, x in zip(part, drafts)
            }
        pieces: dict[int, list[str]] = {}
        for row, origin in enumerate(range(len(rows)) if origins is None else origins):
            pieces.setdefault(origin, []).append(texts[row])
        return [" ".join(filter(None, own)) for own in pieces.values()]

    def score(self, model: Any, batches: Batches[Any]) -> float:
        return character_accuracy(partial(self.write, model), batches)


def _family_of(bundle: Bundle) -> str:
    return bundle.config.model_type or bundle.config.genai_type or ""


def _list_buffers(bundle: Bundle) -> list[str]:
    """Name what only looks like a weight: BART's bias of one row, and Whisper's sinusoids."""
    last = next(node for node in bundle.structure().graph.node if LOGITS in node.output)
    names = [k for k in last.input if k in bundle.arrays and bundle.arrays[k].shape[:-1] == (1,)]
    if _family_of(bundle) == "whisper":
        names += bundle.arrays.keys() & {"encoder.embed_positions.weight"}
    return names


def _generator_of(run: Run, sessions: SessionCache, target: Target) -> Generator:
    def build() -> Generator:
        lent: dict[str, Arrays] = {path: {} for path in encoder_decoder.list_decoders(run.bundle)}
        models = encoder_decoder.make_served(run.bundle, run.learned, lent, external=lent)
        return Generator([(model, lent[path]) for path, model in models.items()], LOGITS, 0, target)

    return sessions.generator(run, target, build)


def _encoded(
    run: Run, rows: Rows, sessions: SessionCache, target: Target, generator: Generator
) -> Iterator[tuple[np.ndarray, Arrays]]:
    """Yield some rows of like length at a time, by their numbers, with the encoder's results."""
    lengths, count = rows.lengths(), 1 if generator.takes_one_row else MOST_ROWS
    order = np.arange(len(rows)) if lengths is None else np.argsort(lengths, kind="stable")
    for part in np.split(order, range(count, len(rows), count)):
        yield part, sessions.predict(run, rows.select(part), None, target)


def _detect(generator: Generator, targets: Targets, context: Arrays) -> Iterator[int]:
    """Yield the token of the language that Whisper finds likeliest for each row."""
    tokens = np.array(list(targets.languages.values()))
    drafts = [
        Draft(targets.prompt(None)[:1], lambda _, logits: int(tokens[logits[tokens].argmax()]), 2)
        for _ in next(iter(context.values()))
    ]
    generator.write(drafts, {}, context)
    return (draft.ids[1] for draft in drafts)


class _Listener(Targets):
    """Detects the languages of the rows to train on, with the model as it came."""

    @cached_property
    def _sessions(self) -> SessionCache:
        return SessionCache()

    @cached_property
    def _run(self) -> Run:
        return Run(self.bundle, Seq2Seq(LOGITS), 0, {})

    def detect(self, rows: Rows) -> Iterator[int]:
        generator = _generator_of(self._run, self._sessions, Target())
        for _, context in _encoded(self._run, rows, self._sessions, Target(), generator):
            yield from _detect(generator, self, context)
