"""One fit by one library, in a process of its own. ``compare.py`` starts it.

An entrant does its imports, which are not timed, and returns its fit. The fit gives the mean loss
of its last epoch and the seconds that each epoch took.
"""

import json
import sys
import tempfile
import time
import warnings
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import texts
from cases import CASES, COMPILED, EAGER, GROUPED, INT8, OURS

FIRST_STEP = "first step"
MISSING = 3
"""The exit status of an entrant that is not installed."""
IGNORED = -100


def onnxcustom(case, file, callbacks=(), precision="full"):
    from onnxcustom import MLP, Head, LoRA, OnnxClassifier, OnnxLanguageModel

    settings = {"max_length": case.shape[0]} if case.has_text else {}
    settings |= {"recompute": True} if case.recompute else {}

    def fit(X, y):
        model = MLP(case.hidden, standardize=False) if case.kind == "mlp" else file
        if case.trains == "lora":
            model = LoRA(model)
        if case.kind in ("tokens", "text"):
            model = Head(model, pooling="mean", replace=False)
        if case.kind == "tokens":
            X = {"input_ids": X, "attention_mask": X * 0 + 1, "token_type_ids": X * 0}
        learner = (OnnxLanguageModel if case.kind == "language" else OnnxClassifier)(
            model,
            trainable="head.*" if case.trains == "head" else None,
            learning_rate=case.rate,
            batch_size=case.batch,
            max_iter=case.epochs,
            shuffle=case.shuffle,
            precision=precision,
            tol=None,
            random_state=0,
            **settings,
        )
        if callbacks:
            learner.set_callbacks(*callbacks)
        learner.fit(X, None if case.kind == "language" else y)
        times = [record["step_time"] * case.steps_per_epoch for record in learner.history_]
        return learner.loss_curve_[-1], times

    return fit


def first_step(case, file):
    """Ends the process with our first step. It is a run apart, since watching steps slows them."""
    from sklearn.callback import FitCallback

    class Stop(FitCallback):
        def on_fit_task_begin(self, estimator, context): ...

        def on_fit_task_end(self, estimator, context): ...

        def on_step_end(self, estimator, context, record):
            print(json.dumps({FIRST_STEP: time.perf_counter() - began}))
            sys.exit()

    return onnxcustom(case, file, [Stop()])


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
    order, times = np.random.default_rng(0).permutation if case.shuffle else np.arange, []
    for _ in range(case.epochs):
        began = time.perf_counter()
        loss = float(train_on(order(case.rows).reshape(-1, case.batch)))
        times.append(time.perf_counter() - began)
    return loss, times


def torch_batch(case, X, y):
    """A function from the numbers of some rows to their inputs and targets."""
    import torch

    y = torch.from_numpy(y)
    if not case.has_text:
        X = torch.from_numpy(X)
        return lambda rows: (X[rows], y[rows])
    ids = [torch.tensor(row) for row in X]

    def padded(rows):
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        if case.kind == "text":
            return pad([ids[i] for i in rows]), y[rows]
        following = pad([ids[i][1:] for i in rows], padding_value=IGNORED)
        return pad([ids[i][:-1] for i in rows]), following.flatten()

    return padded


def pytorch(case, folder, wrap=lambda module: module, *, grouped=False, channels_last=True):
    import networks
    import torch

    torch.optim.Adam([torch.zeros(1)])  # its first use imports much of PyTorch
    if folder:
        import peft  # noqa: F401
        from transformers import BertModel, LlamaForCausalLM  # noqa: F401
    layout = (
        {"memory_format": torch.channels_last} if channels_last and case.kind == "image" else {}
    )

    def fit(X, y):
        X = texts.tokenize(case, X, folder) if case.has_text else X
        batch, module = torch_batch(case, X, y), wrap(networks.build(case, folder).to(**layout))
        weights = [p for p in module.parameters() if p.requires_grad]
        optimizer = torch.optim.Adam(weights, case.rate, fused=True)

        def step(rows):
            inputs, target = batch(rows)
            optimizer.zero_grad()
            logits = module(inputs.to(**layout) if layout else inputs)
            loss = torch.nn.functional.cross_entropy(logits, target, ignore_index=IGNORED)
            del logits  # the backward pass does not need them
            loss.backward()
            optimizer.step()
            return loss.item(), int((target >= 0).sum()) if case.kind == "language" else 1

        def train_on(batches):
            batches = texts.by_length(case, X) if grouped else batches
            losses, counts = zip(*map(step, torch.from_numpy(batches)))
            return np.average(losses, weights=counts)

        return epochs(case, train_on)

    return fit


def torch_compile(case, folder):
    import torch

    return pytorch(case, folder, partial(torch.compile, dynamic=case.has_text))


def ort_module(case, folder):
    from onnxcustom.integrations.torch import OrtModule

    return pytorch(case, folder, OrtModule, channels_last=False)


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


FROM_ONNX = {
    OURS: onnxcustom,
    INT8: partial(onnxcustom, precision="int8"),
    FIRST_STEP: first_step,
    "onnxruntime-training": ort_training,
}
ENTRANTS = FROM_ONNX | {
    EAGER: pytorch,
    GROUPED: partial(pytorch, grouped=True),
    COMPILED: torch_compile,
    "OrtModule": ort_module,
    "scikit-learn": scikit_learn,
    "JAX": jax,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    name, case_name, steps, count, cache, model, folder = sys.argv[1:]
    case = CASES[case_name].resized(int(steps), int(count))
    try:
        fit = ENTRANTS[name](case, model if name in FROM_ONNX else folder)
    except ModuleNotFoundError as error:
        print(error, file=sys.stderr)
        sys.exit(MISSING)
    X, y = texts.sample(case, Path(cache)) if case.has_text else case.data()
    began = time.perf_counter()
    loss, times = fit(X, y)
    seconds = time.perf_counter() - began
    # Not ru_maxrss, which starts from the size of the parent.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    epoch = np.median(times[1:] or times)
    figures = {"fit": seconds, "step": epoch / case.steps_per_epoch, "memory": peak, "loss": loss}
    print(json.dumps(figures | ({"compiling": times[0] - epoch} if name == COMPILED else {})))
