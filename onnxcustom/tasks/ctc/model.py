"""A model made ready to train: a column for each of y's characters, and lines or sound as X."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnxcustom.analysis.last_layer import last_layer
from onnxcustom.analysis.logits import find_scores
from onnxcustom.analysis.outputs import float_tensors, only_output
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.pictures import Preprocessor, make_resizing
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.tracing import Graph, declared_inputs, trace
from onnxcustom.graph.builder import Value, nodes_of, values_of
from onnxcustom.graph.traits import MATRIX_PRODUCTS
from onnxcustom.graph.types import Shape, Type
from onnxcustom.messages import few, warn
from onnxcustom.models.add_classes import with_columns
from onnxcustom.models.images import Images, Slot, with_images
from onnxcustom.models.recipe import Built, Problem, Recipe, bundle_of, with_innermost
from onnxcustom.tasks.ctc import vocabulary
from onnxcustom.tasks.ctc.alphabet import BLANK, Alphabet, find_case, recase

_PADDLE_SIZE = 48, 320
_WAVEFORM = "input_values"


def build_model(
    model: Any,
    problem: Problem,
    words: Collection[str],
    *,
    alphabet: Any,
    output: Any,
    is_raw: bool,
) -> Bundle:
    """Build a model or a recipe, whose ``classes`` are its symbols. The blank may be unplaced."""
    if model is None:
        raise ValueError("OnnxCTC needs a model that scores each frame, such as wav2vec2's export.")
    *recipes, source = _nested(model)
    bare = bundle_of(source, problem)
    graph = trace(bare)
    output = only_output(float_tensors(graph, output))
    old, spare = _read_symbols(bare, graph, output, alphabet)
    ready = _with_symbols(bare, output, old, _add_characters(bare, old, spare, words))
    model = with_innermost(model, lambda _: Built(ready))
    if is_raw and any(len(x.shape or ()) == 4 for x in declared_inputs(bare.structure()).values()):
        model = with_images(model, ())
    has_size = any(isinstance(recipe, Images) and recipe.size is not None for recipe in recipes)
    problem = replace(
        problem,
        usual_preprocessing=partial(_read_as_lines, has_size),
        pictures="whole",
        restore_classes=partial(_restore_symbols, output, words),
    )
    bundle = bundle_of(model, problem)
    if bundle.head:
        raise ValueError("OnnxCTC keeps the model's own last layer. Pass it without Head.")
    if _WAVEFORM in graph.inputs and not bundle.frozen:
        bundle = replace(bundle, frozen=_list_feature_encoder(graph))
    return bundle


def _nested(model: Any) -> Iterator[Any]:
    yield model
    if isinstance(model, Recipe) and hasattr(model, "model"):
        yield from _nested(model.model)


def _list_shapes(bundle: Bundle, graph: Graph, output: str) -> list[Shape | None]:
    """List the shape of the logits for any input, and then the one that the output declares."""
    declared = (x.type for x in bundle.structure().graph.output if x.name == output)
    logits = find_scores(graph.tensors[output]).logits
    return [logits.type.shape, *(Type.from_proto(known).shape for known in declared)]


def has_classes_last(bundle: Bundle, output: str) -> bool:
    """Tell the classes from as many frames, in an output that no Softmax leads to."""
    assert bundle.classes is not None
    graph, count = trace(bundle), len(bundle.classes)
    for shape in _list_shapes(bundle, graph, output):
        # The blank may not have its place among the classes yet.
        fits = [n in (count, count + 1) for n in shape or () if n != 1]
        if sum(fits) == 1:
            return fits[-1]
    if (layer := last_layer(graph, output)) is not None:
        after = nodes_of([graph.tensors[output]], stop=set(layer.outputs))
        if all(node.kind != "Transpose" for node in after):
            return "Conv" not in layer.op_type
    raise UnsupportedModelError(
        f"{output!r} has as many frames as characters, and does not show which axis is which. "
        "Export the model with a LogSoftmax over its characters."
    )


def _read_symbols(
    bundle: Bundle, graph: Graph, output: str, given: Any
) -> tuple[list[str], list[str]]:
    """List the symbols of the columns, and the tokenizer's further ones, which have no column."""
    scores, config = find_scores(graph.tensors[output]), bundle.config
    shapes = _list_shapes(bundle, graph, output)
    if shapes[0] is not None and len(shapes[0]) < 3:
        raise UnsupportedModelError(
            f"{output!r} is {scores.logits.type}, not a score for each row, frame and character."
        )
    widths = [n for shape in shapes for n in (shape or ())[:0:-1] if isinstance(n, int) and n > 1]
    if scores.axis is not None and shapes[0] and isinstance(n := shapes[0][scores.axis], int):
        widths = [n]
    if (entries := vocabulary.find_entries(config, given)) is None:
        width = widths[0] if widths else config.vocabulary_size or 0
        symbols = vocabulary.read_vocabulary(config, width)
        return symbols[: width or None], symbols[width or len(symbols) :]
    if not widths:
        raise UnsupportedModelError(f"the model does not show how many columns {output!r} has.")
    width = next((n for n in widths if 0 <= n - len(entries) <= 2), widths[0])
    return vocabulary.as_symbols(entries, width), []


def _add_characters(
    bundle: Bundle, old: list[str], spare: list[str], words: Collection[str]
) -> list[str]:
    """Put the symbols in y's case, and add those that y needs."""
    alphabet = Alphabet(old).in_case_of(words)
    if alphabet.case and not find_case(text := "".join(words)) and text.lower() != text.upper():
        warn(
            f"The model's letters have one case, and y has both. It is learned, and will be "
            f"written, in {alphabet.case} case."
        )
    symbols = list(alphabet.symbols)
    new = alphabet.lacks(piece for word in words for piece in alphabet.split(word))
    vocabulary.check_writable(bundle.config, new)
    new = [*spare, *sorted({*new} - {*spare}, key=lambda x: (x == " ", x))] if new else []
    if _ends_in_space(symbols) and not spare:
        return [*symbols[:-1], *new, " "]
    return symbols + new


def _ends_in_space(symbols: Sequence[str]) -> bool:
    """Tell PaddleOCR's layout, whose servers take the last column for the space."""
    return (symbols[0], symbols[-1]) == (BLANK, " ")


def _with_symbols(bundle: Bundle, output: str, old: list[str], symbols: list[str]) -> Bundle:
    """Widen the last layer. New columns come last, or before a space that is last."""
    bundle = replace(bundle, classes=np.array(symbols, object))
    if not (added := len(symbols) - len(old)):
        return bundle
    width = len(old) + (BLANK not in old)
    new = sorted({*symbols} - {*recase(old, find_case(symbols))})
    place = width - (_ends_in_space(old) and _ends_in_space(symbols))
    try:
        bundle = with_columns(
            bundle, output, [*range(place), *[None] * added, *range(place, width)]
        )
    except UnsupportedModelError as error:
        why = str(error).partition("this model: ")[2].partition(" Without keep_classes")[0]
        raise UnsupportedModelError(
            f"y has the characters {few(new)}, which the alphabet lacks, "
            f"and the model cannot get columns for them: {why} Or take them out of y."
        ) from error
    return replace(bundle, fresh=bundle.widened)


def _restore_symbols(
    output: str, words: Collection[str], bundle: Bundle, saved: list[str]
) -> Bundle:
    """Give the last layer the symbols that an adapter was saved with."""
    alphabet = Alphabet(saved)
    if new := alphabet.lacks(piece for word in words for piece in alphabet.split(word)):
        raise ValueError(
            f"y has the characters {few(new)}, which the adapter was saved without. Load it with "
            "fit(X) and max_iter=0, and give that estimator to another as its model."
        )
    assert bundle.classes is not None
    return _with_symbols(bundle, output, bundle.classes.tolist(), saved)


def is_paddle(bundle: Bundle) -> bool:
    model = bundle.structure()
    is_converted = any(node.name.startswith("p2o.") for node in model.graph.node)
    return is_converted or "Paddle" in model.producer_name or bundle.config.states("characters")


def _read_as_lines(has_size: bool, bundle: Bundle) -> Preprocessor:
    """Resize to the model's height and pad on the right, as PaddleOCR does."""
    slot, by_paddle = Slot.of(bundle.structure()), is_paddle(bundle)
    height, width = (side if isinstance(side, int) else None for side in slot.sides)
    if not (height or by_paddle or has_size):
        return Preprocessor()  # Images asks for the size
    height = height or _PADDLE_SIZE[0]
    size = height, width or (_PADDLE_SIZE[1] if by_paddle else height)
    resizing = make_resizing("line", size, placement="corner", longest=width)
    if not by_paddle:
        return Preprocessor(resizing)
    return Preprocessor(replace(resizing, filter="linear"), 0.5, 0.5, slot.channels in (3, None))


def _list_feature_encoder(graph: Graph) -> tuple[str, ...]:
    """List the weights of the convolutions that come before any dense layer, and of their norms."""
    late, early = set[Value](), []
    for node in nodes_of(graph.outputs.values()):
        if node.kind in MATRIX_PRODUCTS or not late.isdisjoint(node.inputs):
            late.update(node.outputs)
        elif node.kind == "Conv":
            early.append(node.output)
    behind = set(values_of(early)) if late else set()
    return tuple(k for k, x in graph.stored.items() if x in behind or "feature_extractor." in k)
