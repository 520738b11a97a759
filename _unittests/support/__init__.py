"""What the tests share: models from text, and plain onnxruntime to run them."""

import sys
from contextlib import contextmanager

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
from onnx import numpy_helper

from onnxcustom.testing import check_gradient


def parse(text, opset=21, header="", **weights):
    """A model from ONNX's text format, with keyword arrays as its initializers."""
    imports = f'"": {opset}, "com.microsoft": 1, "ai.onnx.ml": 1, "local": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}] {header}> {text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model


def session(model, threads=1, optimize=True):
    """A session of onnxruntime alone, which is quiet and whose idle threads cost nothing."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena = False  # slower to set up than a small model is to run
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    providers = ["CPUExecutionProvider"]
    return ort.InferenceSession(
        model.SerializeToString(), options, providers, enable_fallback=False
    )


def run(model, feeds, threads=1, optimize=True):
    """The outputs by name, from onnxruntime alone."""
    native = session(model, threads, optimize)
    return dict(zip((o.name for o in native.get_outputs()), native.run(None, feeds)))


@contextmanager
def untraced():
    """Without coverage's tracer, which doubles the time of an exporter or of a long sweep."""
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(tracer)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def check(body, dtype="double", opset=21, low=-2, high=2, **shapes):
    """Check the gradient of `y` in a few nodes, with every size fixed and then every size symbolic.

    A keyword gives the shape of a float input, or the array of a constant.
    """
    rng = np.random.default_rng(0)
    constants = {name: v for name, v in shapes.items() if not isinstance(v, tuple)}
    feeds = {
        name: rng.uniform(low, high, shape).astype({"double": "d", "float": "f"}[dtype])
        for name, shape in shapes.items()
        if name not in constants
    }
    for symbolic in (False, True):
        inputs = []
        for name, x in feeds.items():
            dims = [f"{name}{axis}" if symbolic else str(n) for axis, n in enumerate(x.shape)]
            inputs.append(f"{dtype}[{','.join(dims)}] {name}" if dims else f"{dtype} {name}")
        model = parse(f"g ({','.join(inputs)}) => ({dtype}[] y) {{ {body} }}", opset, **constants)
        check_gradient(model, feeds, list(feeds))
