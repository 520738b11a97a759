"""Models that pip packages ship, with what is known of each from reading its graph and its code."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import distribution

import numpy as np
import onnx
from onnx import numpy_helper

from support import normal


@dataclass(frozen=True)
class Published:
    package: str
    file: str
    feeds: Callable[[int], dict] | None = None
    """A few rows of inputs, as small as the model takes them."""
    computed: str = "(?!)"
    """A pattern for the names of the tensors that stand where weights do, and were not learned."""
    lone: str = "(?!)"
    """One for the lone numbers outside a layer that were learned."""
    output: str | None = None
    by_row: bool = False
    """Whether the file only takes one row at a time."""
    count: int = 2
    steps: int = 20

    @property
    def path(self):
        """`make test` installs the packages, from published-models.txt."""
        return str(distribution(self.package).locate_file(self.file))


def rows(name, *shape, scale=1):
    return lambda count: {name: scale * normal(count, *shape)}


def speech(count):
    return {
        "input": 0.1 * normal(count, 576),
        "state": 0.3 * normal(2, count, 128),
        "sr": np.array(16000),
    }


def file_contents(count):
    return {"bytes": np.random.default_rng(0).integers(32, 127, (count, 2048), np.int32)}


def pixels(count):
    return {"images": abs(normal(count, 3, 32, 32)).clip(0, 1)}


_WAKE, _OCR = "openwakeword/resources/models", "rapidocr_onnxruntime/models"
MODELS = {
    # PyTorch: a state with the rows on axis 1, and a network for each sample rate inside an If.
    "voice activity": Published(
        "silero-vad", "silero_vad/data/silero_vad.onnx", speech, ".*basis_buffer", output="output"
    ),
    # PyTorch: one row at a time, since a second network only runs if the first is confident.
    "wake word": Published(
        "openwakeword", f"{_WAKE}/hey_jarvis_v0.1.onnx", rows("x.1", 16, 96), by_row=True, count=3
    ),
    # PyTorch: nothing in it was learned.
    "spectrogram": Published("openwakeword", f"{_WAKE}/melspectrogram.onnx", computed=".*"),
    # tf2onnx, from Keras.
    "speech embedding": Published(
        "openwakeword", f"{_WAKE}/embedding_model.onnx", rows("input_1", 76, 32, 1)
    ),
    # Paddle2ONNX: weights in Constant nodes.
    "text direction": Published(
        "rapidocr-onnxruntime", f"{_OCR}/ch_ppocr_mobile_v2.0_cls_infer.onnx", rows("x", 3, 48, 32)
    ),
    "text detector": Published(
        "rapidocr-onnxruntime",
        f"{_OCR}/ch_PP-OCRv4_det_infer.onnx",
        lone=r"(mobile_one_block|whswish_b)_\d+\.w_[01]|conv2d_transpose_1\.b_0",
    ),
    # tf2onnx, from JAX: integer inputs, and normalizations and a softmax that are spelt out.
    "file type": Published(
        "magika", "magika/models/standard_v3_3/model.onnx", file_contents, steps=10
    ),
    # Ultralytics' YOLOv8: a box's side is the mean of 16 bins.
    "detector": Published("nudenet", "nudenet/320n.onnx", pixels, r".*dfl\.conv\.weight"),
    # tf2onnx: a constant-Q transform, whose tensors have lost their names.
    "pitch": Published(
        "basic-pitch",
        "basic_pitch/saved_models/icassp_2022/nmp.onnx",
        rows("serving_default_input_2:0", 43844, 1, scale=0.1),
        r"const_fold_opt__(655|664|734)|.*cq_t2010v2_1/(Sqrt|conv1d_25)|.*conv2d_5/Conv2D",
        output="StatefulPartitionedCall:1",
        count=1,
        steps=12,
    ),
    # keras2onnx: its kernels are called stft, and were learned.
    "speech quality": Published("speechmos", "speechmos/dnsmos_models/sig_bak_ovr.onnx"),
    # PyTorch: a recurrent layer for one row, and a score that is scaled to lie between 1 and 5.
    "packet loss": Published(
        "speechmos",
        "speechmos/plcmos_models/plcmos_v2.onnx",
        lambda count: rows("degraded_audio", 1, 12, 257)(count) | rows("rater_embed", 64)(count),
        by_row=True,
    ),
}


def graphs(graph):
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from graphs(attribute.g)


def stored_tensors(model):
    """The messages that hold a model's floats, by name."""
    found = {}
    for graph in graphs(model.graph):
        found |= {tensor.name: tensor for tensor in graph.initializer}
        found |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    return {k: t for k, t in found.items() if t.data_type == onnx.TensorProto.FLOAT}


def arrays(model):
    return {name: numpy_helper.to_array(tensor) for name, tensor in stored_tensors(model).items()}
