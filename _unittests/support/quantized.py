"""Tiny float models, and what onnxruntime's own quantization tools make of them."""

import logging
import tempfile
from contextlib import contextmanager
from pathlib import Path

import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from support import normal, parse

ROWS, IMAGES = normal(24, 32), normal(24, 2, 8, 8)


def mlp(opset=21):
    """Its nodes are named as PyTorch names them."""
    text = """g (float[N, 32] x) => (float[N, 3] y) {
        m = MatMul(x, w1)  a = Add(m, b1)  h = Relu(a)
        s = Gemm <transB = 1> (h, w2, b2)  t = Sigmoid(s)
        y = MatMul(t, w3) }"""
    weights = {"w1": normal(32, 48) / 6, "w2": normal(32, 48) / 7, "w3": normal(32, 3) / 2}
    model = parse(text, opset, b1=normal(48) / 4, b2=normal(32) / 4, **weights)
    return _named(model, m="body/first", a="body/first", s="body/second", y="last")


def cnn(opset=21):
    text = """g (float[N, 2, 8, 8] x) => (float[N, 3] y) {
        c = Conv <pads = [1, 1, 1, 1], kernel_shape = [3, 3]> (x, k1, b1)
        r = Relu(c)  p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r)
        d = Conv <pads = [1, 1, 1, 1], kernel_shape = [3, 3]> (p, k2, b2)
        l = LeakyRelu <alpha = 0.1> (d)  s = Sigmoid(l)  m = Mul(l, s)  a = Add(m, p)
        j = Concat <axis = 1> (a, p)
        v = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (j)
        u = GlobalAveragePool(v)  f = Flatten(u)
        y = Gemm <transB = 1> (f, w, b) }"""
    kernels = {"k1": normal(8, 2, 3, 3) / 4, "k2": normal(8, 8, 3, 3) / 8}
    biases = {"b1": normal(8) / 4, "b2": normal(8, seed=1) / 4, "b": normal(3) / 4}
    model = parse(text, opset, w=normal(3, 16) / 2, **kernels, **biases)
    return _named(model, c="stem", d="block", y="last")


def _named(model, **scopes):
    """With the nodes that give these tensors in these modules."""
    for node in model.graph.node:
        made = node.output[0]
        node.name = f"/{scopes[made]}/{node.op_type}" if made in scopes else made
    del model.opset_import[1:]
    return model


class _Rows(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.pending = [feeds]

    def get_next(self):
        return self.pending.pop() if self.pending else None


@contextmanager
def _scratch(model):
    """A file for a tool to read, and one for it to write. The tools log at length."""
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, Path(folder, "in.onnx"))
            yield Path(folder, "in.onnx"), Path(folder, "out.onnx")
    finally:
        logging.disable(logging.NOTSET)


def static(model, X, form="QDQ", **options):
    """By default with weights of 7 bits, since those of 8 overflow the kernels for AVX2."""
    options = {"activation_type": QuantType.QUInt8, "reduce_range": True} | options
    rows = _Rows(X if isinstance(X, dict) else {"x": X})
    with _scratch(model) as (given, made):
        quantization.quantize_static(given, made, rows, QuantFormat[form], **options)
        return onnx.load(made)


def dynamic(model, **options):
    with _scratch(model) as (given, made):
        quantization.quantize_dynamic(given, made, **{"reduce_range": True} | options)
        return onnx.load(made)


def nbits(model, form="QOperator", **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    options = {"block_size": 16, "quant_format": QuantFormat[form]} | options
    with _scratch(model) as (given, _):
        quantizer = MatMulNBitsQuantizer(onnx.load(given), **options)
        quantizer.process()
        return quantizer.model.model


def bnb4(model, quant_type=1):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    with _scratch(model) as (given, _):
        quantizer = MatMulBnb4Quantizer(onnx.load(given), quant_type, 16)
        quantizer.process()
        return quantizer.model.model


def optimized(model):
    """As the runtime saves a model after fusing its nodes."""
    import onnxruntime as ort

    with _scratch(model) as (given, made):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath, options.log_severity_level = str(made), 4
        ort.InferenceSession(given, options, ["CPUExecutionProvider"])
        return onnx.load(made)


def operators(model):
    return {node.op_type for node in model.graph.node}
