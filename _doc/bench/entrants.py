"""One fit by one library, in a process of its own: ``entrants.py ENTRANT CASE FILE``.

An entrant does its imports, which are not timed, and returns its fit. The fit gives the mean loss
of its last epoch and the seconds that each epoch took.
"""

import json
import sys
import tempfile
import time
import warnings
from itertools import pairwise
from pathlib import Path

import numpy as np
from cases import CASES


def onnxcustom(case, file):
    from onnxcustom import MLP, Head, LoRA, OnnxClassifier

    def fit(X, y):
        model = MLP(case.hidden) if case.kind == "mlp" else file
        if case.kind == "text":
            model = Head(LoRA(file) if case.name == "minilm-lora" else file, pooling="mean")
            X = {"input_ids": X, "attention_mask": X * 0 + 1, "token_type_ids": X * 0}
        learner = OnnxClassifier(
            model,
            trainable="head.*" if case.name == "minilm-head" else None,
            learning_rate=case.rate,
            batch_size=case.batch,
            max_iter=case.epochs,
            tol=None,
            random_state=0,
        ).fit(X, y)
        times = [record["step_time"] * case.steps_per_epoch for record in learner.history_]
        return learner.loss_curve_[-1], times

    return fit


def scikit_learn(case, file):
    from sklearn.neural_network import MLPClassifier

    def fit(X, y):
        began = time.perf_counter()
        learner = MLPClassifier(
            case.hidden,
            alpha=0,
            batch_size=case.batch,
            max_iter=case.epochs,
            n_iter_no_change=case.epochs,
            random_state=0,
        ).fit(X, y)
        return learner.loss_, [(time.perf_counter() - began) / case.epochs] * case.epochs

    return fit


def epochs(case, train_on):
    """Time `train_on`, which takes the rows of each batch and gives their mean loss."""
    rng, times = np.random.default_rng(0), []
    for _ in range(case.epochs):
        began = time.perf_counter()
        loss = float(train_on(rng.permutation(case.rows).reshape(-1, case.batch)))
        times.append(time.perf_counter() - began)
    return loss, times


def pytorch(case, file, wrap=lambda module: module):
    import networks
    import torch

    torch.optim.Adam([torch.zeros(1)])  # its first use imports much of PyTorch
    if case.kind == "text":
        from transformers import BertModel  # noqa: F401

    def fit(X, y):
        X, y, module = torch.from_numpy(X), torch.from_numpy(y), wrap(networks.build(case, file))
        weights = [p for p in module.parameters() if p.requires_grad]
        optimizer = torch.optim.Adam(weights, case.rate, fused=True)

        def step(rows):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(module(X[rows]), y[rows])
            loss.backward()
            optimizer.step()
            return loss.item()

        return epochs(case, lambda batches: np.mean([step(b) for b in torch.from_numpy(batches)]))

    return fit


def ort_module(case, file):
    from onnxcustom.integrations.torch import OrtModule

    return pytorch(case, file, OrtModule)


def jax(case, file):
    import jax
    import jax.numpy as jnp
    import optax

    jax.devices()
    adam = optax.adam(case.rate)

    def loss_of(layers, x, y):
        for i, (weight, bias) in enumerate(layers):
            x = (jax.nn.relu(x) if i else x) @ weight + bias
        return optax.softmax_cross_entropy_with_integer_labels(x, y).mean()

    @jax.jit
    def epoch(state, X, y, batches):
        def step(state, rows):
            layers, moments = state
            loss, gradient = jax.value_and_grad(loss_of)(layers, X[rows], y[rows])
            updates, moments = adam.update(gradient, moments)
            return (optax.apply_updates(layers, updates), moments), loss

        state, losses = jax.lax.scan(step, state, batches)
        return state, losses.mean()

    def fit(X, y):
        rng, X, y, layers = np.random.default_rng(0), jnp.asarray(X), jnp.asarray(y), []
        for fans in pairwise(case.layers):
            bound = (6 / sum(fans)) ** 0.5
            layers.append([rng.uniform(-bound, bound, s).astype("f") for s in (fans, fans[1])])
        state = layers, adam.init(layers)

        def train_on(batches):
            nonlocal state
            state, loss = epoch(state, X, y, batches)
            return loss

        return epochs(case, train_on)

    return fit


def ort_training(case, file):
    import onnx
    from onnxruntime.training import api, artifacts

    def fit(X, y):
        model = onnx.load(file)
        with tempfile.TemporaryDirectory() as folder:
            artifacts.generate_artifacts(
                model,
                requires_grad=[tensor.name for tensor in model.graph.initializer],
                loss=artifacts.LossType.CrossEntropyLoss,
                optimizer=artifacts.OptimType.AdamW,  # with no weight decay by default
                artifact_directory=folder,
            )
            state = api.CheckpointState.load_checkpoint(f"{folder}/checkpoint")
            module = api.Module(f"{folder}/training_model.onnx", state)
            optimizer = api.Optimizer(f"{folder}/optimizer_model.onnx", module)
        optimizer.set_learning_rate(case.rate)

        def step(rows):
            loss = module(X[rows], y[rows])
            optimizer.step()
            module.lazy_reset_grad()
            return loss

        return epochs(case, lambda batches: np.mean([step(rows) for rows in batches]))

    return fit


ENTRANTS = {
    "onnxcustom": onnxcustom,
    "scikit-learn": scikit_learn,
    "PyTorch": pytorch,
    "OrtModule": ort_module,
    "JAX": jax,
    "onnxruntime-training": ort_training,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    name, case, file = sys.argv[1], CASES[sys.argv[2]], sys.argv[3]
    fit, (X, y) = ENTRANTS[name](case, file), case.data()
    began = time.perf_counter()
    loss, times = fit(X, y)
    seconds = time.perf_counter() - began
    # Not ru_maxrss, which starts from the size of the parent.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    step = np.median(times[1:]) / case.steps_per_epoch
    print(json.dumps({"fit": seconds, "step": step, "memory": peak, "loss": loss}))
