"""What the library hands to the runtime, seen from the runtime's side."""

import threading
from contextlib import contextmanager
from unittest import mock

import onnx
import onnxruntime as ort

from onnxcustom.compiler import pipeline

_SESSION, _PATCHING = ort.InferenceSession, threading.Lock()


@contextmanager
def sessions():
    """The graph and the number of threads of each session that this thread makes."""
    made, thread = [], threading.get_ident()

    def recording(model, options, *args, **kwargs):
        if threading.get_ident() == thread:
            made.append((onnx.load_from_string(model).graph, options.intra_op_num_threads))
        return _SESSION(model, options, *args, **kwargs)

    with _PATCHING, mock.patch.object(ort, "InferenceSession", recording):
        yield made


def nodes_in(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_in(attribute.g)


def without_pass(monkeypatch, name):
    others = [entry for entry in pipeline.PASSES if entry.name != name]
    assert len(others) == len(pipeline.PASSES) - 1
    monkeypatch.setattr(pipeline, "PASSES", others)
