"""The names of devices. A mock stands for what CUDA alone has; `_unittests/device` computes."""

import pickle
import sys
from dataclasses import replace

import onnx
import onnxruntime as ort
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

from onnxcustom import MLP, OnnxRegressor
from onnxcustom.exceptions import ProviderError
from onnxcustom.runtime import Session, devices, plugins, probe, resolve_device

from support import normal

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
X, Y = normal(40, 3), normal(40)


def regressor(device):
    return OnnxRegressor(MLP((4,)), max_iter=3, tol=None, random_state=0, device=device)


@pytest.fixture
def install(monkeypatch):
    """Pretend that the runtime has these providers, and the machine so many GPUs.

    Gives a list of what then happens: "preload", and each list of providers that is asked for.
    """
    real = ort.InferenceSession

    def pretend(providers, gpus=0, *, raises=False, cudnn=True):
        events = []

        class Native(real):
            """Computes on the CPU, whatever it has been asked for."""

            def __init__(self, model, options, asked, **_):
                super().__init__(model, options, [CPU])
                asked = [(name, {}) if isinstance(name, str) else name for name in asked]
                events.extend([asked] * (asked != [(CPU, {})] and asked not in events))
                self.operators = {node.op_type for node in onnx.load_from_string(model).graph.node}
                self.started = [
                    name for name, o in asked if name == CPU or int(o.get("device_id", 0)) < gpus
                ]
                if raises and len(self.started) < len(asked):
                    raise RuntimeError("invalid device ordinal")

            def get_providers(self):
                return self.started

            def run_with_iobinding(self, *arguments):
                if not cudnn and {"Conv", "ReduceMean"} <= self.operators:
                    raise RuntimeError("libcudnn.so.9: cannot open shared object file")
                return super().run_with_iobinding(*arguments)

        def in_host_memory(model, device, **options):
            return Session(model, replace(device, kind="cpu"), **options)

        monkeypatch.setattr(probe, "Session", in_host_memory)
        monkeypatch.setattr(ort, "preload_dlls", lambda: events.append("preload"), raising=False)
        monkeypatch.setattr(plugins, "start", lambda *_, **__: "there is none")
        monkeypatch.setattr(ort, "get_available_providers", lambda: providers)
        monkeypatch.setattr(ort, "InferenceSession", Native)
        monkeypatch.setattr(devices, "_start", devices._start.__wrapped__)
        return events

    return pretend


@pytest.mark.parametrize(
    "device",
    ["cpu", [CPU], [(CPU, {})], ort.OrtDevice.make("cpu", 0), resolve_device("cpu").native()],
)
def test_every_spelling_of_the_cpu_trains_clones_and_pickles(device):
    assert str(resolve_device(device)) == "cpu"
    fitted = pickle.loads(pickle.dumps(clone(regressor(device)).fit(X, Y)))
    assert_allclose(fitted.predict(X), regressor("cpu").fit(X, Y).predict(X))


@pytest.mark.parametrize(
    ("device", "name", "first"),
    [
        ("cuda", "cuda:0", (CUDA, {"device_id": 0})),
        ("cuda:1", "cuda:1", (CUDA, {"device_id": 1})),
        ("auto", "cuda:0", (CUDA, {"device_id": 0})),
        (ort.OrtDevice.make("cuda", 1), "cuda:1", (CUDA, {"device_id": 1})),
        ([CUDA, CPU], "cuda:0", CUDA),
        ([[CUDA, {"device_id": "1"}]], "cuda:1", (CUDA, {"device_id": "1"})),
        ([TENSORRT, CUDA], "cuda:0", TENSORRT),
        ([CPU, CUDA], "cpu", CPU),
    ],
)
def test_names_providers_and_back(install, device, name, first):
    install([TENSORRT, CUDA, CPU], gpus=2)
    found = resolve_device(device)
    assert (str(found), found.providers[0]) == (name, first)
    assert str(resolve_device(name)) == str(resolve_device(found.native())) == name


@pytest.mark.parametrize("raises", [False, True])
def test_a_gpu_that_is_listed_but_does_not_start_is_refused(install, raises):
    install([CUDA, CPU], gpus=2, raises=raises)
    with pytest.raises(ProviderError, match=r"did not start.*\['cpu', 'cuda:0', 'cuda:1'\]"):
        resolve_device("cuda:2")


@pytest.mark.parametrize(
    ("providers", "advice"), [([CPU], "install onnxruntime-gpu"), ([CUDA, CPU], "its driver")]
)
def test_only_auto_settles_for_the_cpu(install, providers, advice):
    install(providers)
    assert str(resolve_device("auto")) == "cpu"
    for device in ("cuda", ort.OrtDevice.make("cuda", 0), [CUDA, CPU], [CPU, CUDA]):
        with pytest.raises(ProviderError, match=advice):
            resolve_device(device)


def test_a_missing_cudnn_shows_in_the_probe(install):
    install([CUDA, CPU], gpus=1, cudnn=False)
    with pytest.raises(ProviderError, match=r"libcudnn.*onnxruntime-gpu\[cuda,cudnn\]"):
        resolve_device("cuda")
    assert str(resolve_device("auto")) == "cpu"


@pytest.mark.parametrize("lost", [1, 3, 5])
def test_a_gpu_that_loses_one_step_is_refused(install, monkeypatch, lost):
    install([CUDA, CPU], gpus=1)
    run = Session.run_bound

    def faulty(session, binding, **options):
        session.n_runs = getattr(session, "n_runs", 0) + 1
        if session.device.provider != CUDA or session.n_runs != lost:
            run(session, binding, **options)

    monkeypatch.setattr(Session, "run_bound", faulty)
    with pytest.raises(ProviderError, match=rf"computes wrongly.*loss of step {lost}.*'cpu'"):
        resolve_device("cuda")
    assert str(resolve_device("auto")) == "cpu"


def test_the_libraries_from_pip_are_loaded_first_and_tf32_can_be_switched_off(install):
    events = install([CUDA, CPU], gpus=1)
    device = resolve_device([(CUDA, {"use_tf32": 0})])
    assert events == ["preload", [(CUDA, {"use_tf32": "0"})]]
    assert (str(device), device.request(ort.SessionOptions())) == (
        "cuda:0",
        [(CUDA, {"use_tf32": 0})],
    )


def test_webgpu_without_its_plugin_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_webgpu", None)
    monkeypatch.setattr(plugins, "registered", lambda provider=None: [])
    with pytest.raises(ProviderError, match=r"pip install 'onnxcustom\[webgpu\]'"):
        regressor("webgpu").fit(X, Y)


@pytest.mark.parametrize(
    "device",
    [
        "webgpu:1",
        "gpu",
        "cuda:",
        "cuda:-1",
        "cuda:999",
        "",
        None,
        0,
        [],
        ["Quantum"],
        [(CUDA, {"device_id": -1})],
    ],
)
def test_an_unknown_device_lists_what_is_there(device):
    with pytest.raises(ProviderError, match=rf"devices here are \['cpu'.*{CPU}"):
        regressor(device).fit(X, Y)


def test_a_pickle_that_names_an_absent_device_loads_and_moves():
    fitted = regressor("cpu").fit(X, Y)
    expected = fitted.predict(X)
    loaded = pickle.loads(pickle.dumps(fitted.set_params(device="cuda:999")))
    with pytest.raises(ProviderError, match="cuda:999"):
        loaded.predict(X)
    assert_allclose(loaded.set_params(device="cpu").predict(X), expected)
    assert loaded.partial_fit(X, Y).n_iter_ == 4
