"""Every pass that a graph goes through on its way to the runtime, in order.

With the environment variable ``ONNXCUSTOM_DUMP`` set to a folder, the graph is written there after
each pass, without the data of its large constants.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, Literal, NamedTuple

from onnxcustom.compiler import logits, single_step
from onnxcustom.compiler.gpu import faults, float32, indices, operators
from onnxcustom.graph import Function, Value
from onnxcustom.graph.export import to_model
from onnxcustom.passes import (
    batch_last,
    hoisting,
    int8,
    kernels,
    modes,
    packing,
    precision,
    quantization,
    recognition,
)
from onnxcustom.passes.compressed import with_late_dequantization
from onnxcustom.passes.cubic import with_cubic_layout
from onnxcustom.passes.images import channels_last, depthwise, normalization, patches, winograd
from onnxcustom.passes.images.choice import is_for_images
from onnxcustom.passes.memory import attention, masks, recomputation, unpacking
from onnxcustom.passes.simplify import simplify
from onnxcustom.runtime import Device, Session, available_threads, block_size

DUMP = "ONNXCUSTOM_DUMP"
Mode = Literal["inference", "training", "as exported"]
_dumped = itertools.count()


@dataclass(frozen=True)
class Target:
    """Where a graph is to run, and what for. It decides which passes apply."""

    device: Device = field(default_factory=Device)
    n_threads: int | None = None
    """None chooses by the cost of the graph."""
    mode: Mode = "inference"
    """What Dropout and BatchNormalization do."""
    mixed_precision: bool = False
    batch_size: int = 1
    recompute: bool = False
    is_slow: bool = False
    """Whether a step takes so long that nothing is gained by taking several in one run."""
    int8: bool = False
    """Whether products with frozen matrices may be rounded to integers."""


class Stage(Enum):
    """The points at which passes run. A graph goes through those that it has."""

    LOSS = auto()
    """The model and its loss as they were built, for training and for validation."""
    FORWARD = auto()
    """The model and its loss, before the gradient is taken."""
    LAYERS = auto()
    """The same once it is lowered, for ``fit`` alone. A pass may give a layer its gradient."""
    GRADIENT = auto()
    """The forward and the backward pass of an objective, without the update."""
    WHOLE = auto()
    """After the gradient and the update, and before anything is split off."""
    KERNELS = auto()
    """What ``fit`` runs on each batch: without a frozen trunk, and with sparse products."""
    CHUNK = auto()
    """What is run on each chunk of rows with no gradient: a prediction, a loss, a frozen trunk."""
    STEPS = auto()
    """A step, which is to be taken several times in one run of its session."""
    RUN = auto()
    """All that one such run computes. A pass may change the types of its inputs and outputs."""
    EXPORT = auto()
    """Every graph, just before it becomes a model."""


class Pass(NamedTuple):
    stage: Stage
    name: str
    run: Callable[..., Function]
    applies: Callable[[Target], bool] = lambda target: True
    arguments: Callable[[Target], Sequence[Any]] = lambda target: ()
    """What `run` is told of the target, after the function."""


def _on_outputs(rewrite: Callable[..., Sequence[Value]]) -> Any:
    return lambda function, *more: function.rewritten(lambda outputs: rewrite(outputs, *more))


def _in_mode(*wanted: Mode) -> Callable[[Target], bool]:
    return lambda target: target.mode in wanted


def _mixed(target: Target) -> bool:
    return target.mixed_precision


def _on_cpu(target: Target) -> bool:
    return target.device.is_host


def _on_gpu(target: Target) -> bool:
    return not _on_cpu(target)


def _mixed_on_cpu(target: Target) -> bool:
    return _mixed(target) and _on_cpu(target)


def _int8_on_cpu(target: Target) -> bool:
    return target.int8 and _on_cpu(target)


def _large_batch_on_cpu(target: Target) -> bool:
    return _on_cpu(target) and target.batch_size >= batch_last.MIN_BATCH


def _inferring_on_cpu(target: Target) -> bool:
    return _on_cpu(target) and target.mode == "inference"


def _unscaled_on_cpu(target: Target) -> bool:
    """A gradient that is taken ahead of the loss scale would underflow in float16."""
    return _on_cpu(target) and target.mode == "training" and not _mixed(target)


def _for_images(
    name: str, rewrite: Any, arguments: Callable[[Target], Sequence[Any]] = lambda target: ()
) -> Pass:
    def run(function: Function, *facts: Any) -> Function:
        is_suited = is_for_images([*function.outputs.values()], block_size)
        return _on_outputs(rewrite)(function, *facts) if is_suited else function

    return Pass(Stage.LAYERS, name, run, _on_cpu, arguments)


def _batch(target: Target) -> list[int]:
    return [target.batch_size]


def _loader(target: Target) -> list[Any]:
    threads = target.n_threads or available_threads()
    return [lambda model: Session(model, Device(), threads, optimize=False).run]


def _recomputing(target: Target) -> bool:
    return target.recompute


def _recomputing_on_cpu(target: Target) -> bool:
    return _recomputing(target) and _on_cpu(target)


def _keeping(target: Target) -> bool:
    return _on_cpu(target) and not target.recompute


def _scanning(target: Target) -> bool:
    return _on_cpu(target) and not target.is_slow


PASSES = (
    Pass(Stage.LOSS, "logits", logits.with_logits_in_pieces, _inferring_on_cpu),
    Pass(Stage.LOSS, "logit_gradients", logits.with_gradients_in_pieces, _unscaled_on_cpu),
    Pass(Stage.FORWARD, "inference_mode", _on_outputs(modes.for_inference), _in_mode("inference")),
    Pass(Stage.FORWARD, "idle_dropout", _on_outputs(modes.obey_flags), _in_mode("as exported")),
    Pass(Stage.FORWARD, "layers", _on_outputs(recognition.recognise_layers), _in_mode("training")),
    Pass(Stage.FORWARD, "training_mode", modes.for_training, _in_mode("training", "as exported")),
    Pass(Stage.FORWARD, "half_products", _on_outputs(precision.with_half_products), _mixed),
    Pass(Stage.LAYERS, "packing", packing.for_training, _on_cpu, _batch),
    _for_images("late_relu", channels_last.with_late_relu),
    _for_images("folded_normalization", normalization.with_folded_normalization, _batch),
    _for_images("winograd", winograd.with_winograd, _batch),
    _for_images("patches", patches.with_patch_products, _batch),
    _for_images("depthwise", depthwise.with_blocked_depthwise, lambda _: [block_size]),
    _for_images("channels_last", channels_last.with_channels_last),
    Pass(Stage.LAYERS, "attention", attention.with_attention_in_pieces, _recomputing_on_cpu),
    Pass(Stage.GRADIENT, "recomputation", recomputation.with_blocks_again, _recomputing),
    Pass(Stage.GRADIENT, "cheap_recomputation", recomputation.with_arithmetic_again, _keeping),
    Pass(Stage.WHOLE, "simplify", _on_outputs(simplify)),
    Pass(Stage.WHOLE, "rounding", _on_outputs(precision.with_explicit_rounding), _mixed_on_cpu),
    Pass(Stage.KERNELS, "quick_kernels", _on_outputs(kernels.with_quick_kernels), _on_cpu),
    Pass(Stage.KERNELS, "batch_last", _on_outputs(batch_last.with_batch_last), _large_batch_on_cpu),
    Pass(Stage.KERNELS, "early_masks", _on_outputs(masks.with_early_masks), _on_cpu, _batch),
    Pass(Stage.KERNELS, "int8", _on_outputs(int8.with_integer_products), _int8_on_cpu, _loader),
    Pass(Stage.KERNELS, "float_products", _on_outputs(unpacking.with_float_products), _on_cpu),
    Pass(Stage.KERNELS, "quick_unpacking", _on_outputs(unpacking.with_quick_unpacking), _on_cpu),
    Pass(Stage.KERNELS, "late_dequantization", _on_outputs(with_late_dequantization)),
    Pass(Stage.CHUNK, "inference_packing", packing.for_inference, _on_cpu),
    Pass(Stage.STEPS, "scan", hoisting.scanned, _scanning),
    Pass(Stage.STEPS, "single_step", single_step.singly, lambda target: not _scanning(target)),
    Pass(Stage.RUN, "float32", float32.in_float32, _on_gpu),
    Pass(Stage.EXPORT, "clean_up", _on_outputs(simplify)),
    Pass(Stage.EXPORT, "int32_rounding", _on_outputs(quantization.with_int32_rounding)),
    Pass(Stage.EXPORT, "requantized_moves", _on_outputs(quantization.with_requantized_moves)),
    Pass(Stage.EXPORT, "checked_indices", _on_outputs(indices.with_checked_indices), _on_gpu),
    Pass(Stage.EXPORT, "faulty_kernels", _on_outputs(faults.without_faulty_kernels), _on_gpu),
    Pass(Stage.EXPORT, "formulas", _on_outputs(operators.without_missing_operators), _on_gpu),
    Pass(Stage.EXPORT, "int32", _on_outputs(indices.with_narrow_integers), _on_gpu),
    Pass(Stage.EXPORT, "last_clean_up", _on_outputs(simplify), _on_gpu),
    Pass(Stage.EXPORT, "cubic_layout", _on_outputs(with_cubic_layout)),
)


def pipeline(target: Target) -> list[Pass]:
    """The passes that apply to a target, in order."""
    return [entry for entry in PASSES if entry.applies(target)]


def run_passes(stage: Stage, function: Function, target: Target) -> Function:
    for entry in pipeline(target):
        if entry.stage is stage:
            function = entry.run(function, *entry.arguments(target))
            if folder := os.environ.get(DUMP):
                _dump(function, Path(folder, f"{os.getpid()}-{next(_dumped):04}-{entry.name}.onnx"))
    return function


def tensor_names(function: Function) -> tuple[dict[Any, str], dict[Any, str]]:
    """What a model calls the function's inputs, and its outputs. Numbers keep them apart."""
    return (
        {name: f"in{i}:{name}" for i, name in enumerate(function.inputs)},
        {name: f"out{i}:{name}" for i, name in enumerate(function.outputs)},
    )


def with_tensor_names(function: Function) -> Function:
    inputs, outputs = tensor_names(function)
    return Function(
        {inputs[name]: value for name, value in function.inputs.items()},
        {outputs[name]: value for name, value in function.outputs.items()},
    )


def _dump(function: Function, path: Path) -> None:
    named = with_tensor_names(function)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(to_model(named.inputs, named.outputs, external={}).SerializeToString())
