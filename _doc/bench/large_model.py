"""Train, pickle and export a model that is larger than protobuf's limit of 2 GiB.

It writes about 7 GB into a temporary folder, and removes that at the end.
"""

import argparse
import pickle
import resource
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from onnxcustom import LoRA, OnnxRegressor


def write_model(path, layers, width, rng):
    """A stack of residual layers, whose matrices go straight into a file of external data."""
    nodes, weights = [], []
    with path.with_suffix(".data").open("wb") as data:
        for i in range(layers):
            matrix = (rng.random((width, width), np.float32) - 0.5) / np.float32(width**0.5)
            tensor = onnx.TensorProto(name=f"w{i}", dims=matrix.shape, data_location="EXTERNAL")
            tensor.data_type = onnx.TensorProto.FLOAT
            place = {
                "location": Path(data.name).name,
                "offset": data.tell(),
                "length": matrix.nbytes,
            }
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            matrix.tofile(data)
            weights.append(tensor)
            nodes += [
                helper.make_node("MatMul", [f"h{i}", f"w{i}"], [f"z{i}"]),
                helper.make_node("Tanh", [f"z{i}"], [f"t{i}"]),
                helper.make_node("Add", [f"h{i}", f"t{i}"], [f"h{i + 1}"]),
            ]
    x, y = (helper.make_tensor_value_info(f"h{i}", 1, ["N", width]) for i in (0, layers))
    graph = helper.make_graph(nodes, "stack", [x], [y], weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path
    )


def report(what, folder):
    size = sum(file.stat().st_size for file in folder.iterdir()) / 2**30
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{what}: {size:.2f} GiB on disk; peak memory so far {peak:.1f} GiB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=33)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--full", action="store_true", help="train every weight, not adapters")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    X, y = rng.standard_normal((2, 8, arguments.width), np.float32)

    with tempfile.TemporaryDirectory() as temporary:
        source, pickled, exported = (Path(tempfile.mkdtemp(dir=temporary)) for _ in range(3))
        write_model(path := source / "model.onnx", arguments.layers, arguments.width, rng)
        model = path if arguments.full else LoRA(path)
        learner = OnnxRegressor(model, optimizer="sgd", learning_rate=0.01, max_iter=3, tol=None)
        learner.set_params(batch_size=len(X), random_state=0).fit(X, y)
        print("loss in each epoch:", " ".join(f"{loss:.4f}" for loss in learner.loss_curve_))
        report("trained", source)
        shutil.rmtree(source)

        with (pickled / "learner.pickle").open("wb") as file:
            pickle.dump(learner, file, protocol=5)
        del learner
        with (pickled / "learner.pickle").open("rb") as file:
            learner = pickle.load(file)
        report("pickled and loaded", pickled)

        onnx.save(learner.to_onnx(), exported / "model.onnx", save_as_external_data=True)
        report("exported", exported)
        expected = learner.predict(X)
        del learner
        (found,) = onnxruntime.InferenceSession(exported / "model.onnx").run(None, {"h0": X})
        np.testing.assert_allclose(found, expected, atol=1e-3)
        print(f"loss of the export, which predicts as the learner: {np.mean((found - y) ** 2):.4f}")


if __name__ == "__main__":
    main()
