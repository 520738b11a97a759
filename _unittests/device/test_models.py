"""Whole models train on a device as on the CPU, and their tensors stay there."""

import numpy as np
import onnx
import pytest

from onnxcustom import MLP, LoRA, OnnxCTC, OnnxDetector, OnnxLanguageModel
from onnxcustom.estimators import language
from onnxcustom.step import stepper
from onnxcustom.training import AdamW

from support import detectors, normal, parse, run, transcribers, zoo
from support.decoders import save_built, save_decoder
from support.devices import DEVICE, close, fit_on_both, profiled, tensors
from support.fitting import PLAIN, classifier, labels, regressor

ROWS = 8
ARCHITECTURES = [
    "experts", "factorization_machine", "lenet", "resnet", "mobilenet", "convnext", "unet",
    "wavenet", "gru", "vit", "bert", "llama",
]  # fmt: skip


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_trains_as_on_the_cpu(name):
    model, feeds = zoo.export(name, dynamo=False), zoo.inputs(name, ROWS)
    before = run(model, feeds)["y"]
    y = before + normal(*before.shape)
    found, expected = fit_on_both(regressor(model, learning_rate=0.01, max_iter=1), feeds, y)
    after = expected.predict(feeds)
    assert np.abs(after - before).max() > 1e-3
    close(found.predict(feeds), after)


def test_a_detector_trains_as_on_the_cpu():
    X, y = detectors.squares(4)
    model = OnnxDetector(detectors.export("v8"), **PLAIN | {"learning_rate": 0.01})
    found, expected = fit_on_both(model.set_params(confidence=0.1), X, y)
    close(*(fitted.predict(X)[0]["boxes"][0] for fitted in (found, expected)))


def test_a_line_reader_trains_as_on_the_cpu():
    y = ["abba", "", "c dx", "d"]
    X = transcribers.lines(y)
    found, expected = fit_on_both(OnnxCTC(transcribers.paddle(), **PLAIN), X, y)
    assert found.predict(X) == expected.predict(X)


@pytest.mark.parametrize(
    ("kind", "recompute"), [("with past", False), ("int4", False), ("int4", True)]
)
def test_a_language_model_trains_and_writes_as_on_the_cpu(kind, recompute, tmp_path, caplog):
    folder = (save_built if kind == "int4" else save_decoder)(tmp_path, kind)
    prompts, answers = ["w7 w8", "w9", "w10 w11 w12", "w14"], ["w20 w21", "w23 w24", "w25", "w26"]
    model = OnnxLanguageModel(LoRA(folder, rank=2), recompute=recompute, **PLAIN)
    found, expected = fit_on_both(model, prompts, answers)
    assert found.loss_curve_[1] < found.loss_curve_[0]
    assert found.generate(prompts[:1], 3) == expected.generate(prompts[:1], 3)
    assert "left to the CPU" not in caplog.text


def written(fitted, device, monkeypatch):
    """The logits of each token that `generate` writes."""
    seen = []

    def recorded(logits, **_):
        seen.append(logits)
        return 7 + len(seen)

    monkeypatch.setattr(language, "sample", recorded)
    fitted.set_params(device=device).generate(["w7 w8 w9"], 3)
    return np.array(seen)


@pytest.mark.parametrize("kind", ["merged", "fp32"])
def test_generate_reads_its_cache_as_on_the_cpu(kind, tmp_path, monkeypatch):
    folder = (save_built if kind == "fp32" else save_decoder)(tmp_path, kind)
    fitted = OnnxLanguageModel(folder, max_iter=0).fit(["w7 w8"])
    close(written(fitted, DEVICE, monkeypatch), written(fitted, "cpu", monkeypatch))


def test_generate_goes_round_a_faulty_kernel(tmp_path, monkeypatch):
    text = """g (int64[N,T] input_ids) => (float[N,T,48] logits) {
        e = Gather(words, input_ids)
        channels = Transpose<perm=[0,2,1]>(e)
        mixed = Conv<pads=[2,0]>(channels, six_channels)
        h = Transpose<perm=[0,2,1]>(mixed)
        logits = MatMul(h, head) }"""
    model = parse(text, words=normal(48, 6), six_channels=normal(8, 6, 3), head=normal(8, 48))
    onnx.save(model, save_decoder(tmp_path, "with past") / "model.onnx")
    fitted = OnnxLanguageModel(tmp_path, max_iter=0).fit(["w7 w8"])
    close(written(fitted, DEVICE, monkeypatch), written(fitted, "cpu", monkeypatch))


@pytest.mark.parametrize("name", ["mlp", "resnet", "bert"])
def test_only_batches_go_up_and_only_a_summary_comes_down(name, monkeypatch, tmp_path, caplog):
    model = MLP((5,), dropout=0.2) if name == "mlp" else zoo.export(name, dynamo=False)
    model, feeds = LoRA(model, rank=2) if name == "bert" else model, zoo.inputs(name, ROWS)
    learner = classifier(model, optimizer="adam", clip_norm=1.0, max_iter=1, device=DEVICE)
    on_host, allocate = [], stepper.allocate

    def recorded(shape, dtype, device):
        on_host.extend([(tuple(shape), np.dtype(dtype).kind)] * device.is_host)
        return allocate(shape, dtype, device)

    monkeypatch.setattr(stepper, "allocate", recorded)
    with profiled(monkeypatch, tmp_path) as events:
        learner.fit(feeds["x"] if name == "mlp" else feeds, labels(ROWS))

    summary, *counters = on_host
    assert summary[0][0] < 10 and set(counters) == {((), "i")}
    assert {"MatMul", "Gemm"} & {e["op_name"] for e in events if "CPU" not in e["provider"]}
    integers = [x[0].size for x in feeds.values() if x.dtype.kind == "i"]
    largest = learner.batch_size * max(integers, default=1)
    for event in events:
        assert event["op_name"] != "MemcpyToHost", event
        if "CPU" in event["provider"]:
            assert {dtype for dtype, _ in tensors(event, "input")} <= {"int64", "int32"}, event
        elif event["op_name"] == "MemcpyFromHost":
            assert tensors(event, "input")[0][1] <= largest, event
    assert "left to the CPU" not in caplog.text


def test_a_large_table_of_which_few_rows_are_read():
    text = "g (int64[N] ids) => (float[N,32] y) { y = Gather(words, ids) }"
    model, ids = parse(text, words=normal(9000, 32)), np.array([7, 8999, 7, 300, 7, 0])
    fit_on_both(regressor(model, optimizer=AdamW(weight_decay=0.3)), ids, normal(6, 32))
