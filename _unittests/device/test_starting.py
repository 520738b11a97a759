"""Finding WebGPU, for real: by its names, without an adapter, and with one that cannot serve."""

import os
import pickle
import subprocess
import sys
from functools import cache
from importlib.metadata import version

import onnxruntime as ort
import pytest

from onnxcustom.exceptions import ProviderError
from onnxcustom.runtime import plugins, resolve_device, trial
from onnxcustom.runtime.plugins import WEBGPU

from support.devices import NAME, close
from support.resumable import X, Y, learner

pytestmark = pytest.mark.skipif(NAME != "webgpu", reason="another device was asked for")

FAULTS = {
    # The plugin 0.5 gives wrong numbers with this option, and no error.
    "shared allocator": """
def options(real=ort.SessionOptions):
    made = real()
    made.add_session_config_entry("session.use_env_allocators", "1")
    return made
ort.SessionOptions = options""",
    # A binding that serves again does nothing.
    "stale binding": f"""
def run(session, binding, real=ort.InferenceSession.run_with_iobinding):
    if not hasattr(binding, "has_run") or {WEBGPU!r} not in session.get_providers():
        binding.has_run = real(session, binding)
ort.InferenceSession.run_with_iobinding = run""",
}


def test_every_spelling_trains_and_pickles():
    (plugin,) = (device for device in ort.get_ep_devices() if device.ep_name == WEBGPU)
    expected = learner(max_iter=1).fit(X, Y).predict_proba(X)
    for device in (plugin, WEBGPU, "webgpu:0", [(WEBGPU, {"preferredLayout": "NCHW"})]):
        assert str(resolve_device(device)) == "webgpu:0"
        fitted = pickle.loads(pickle.dumps(learner(max_iter=1, device=device).fit(X, Y)))
        close(fitted.predict_proba(X), expected)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_plugin_that_trains_wrongly_is_refused(fault, tmp_path, monkeypatch):
    if fault == "shared allocator" and not version("onnxruntime-ep-webgpu").startswith("0.5."):
        pytest.skip("this plugin is not known to have the fault")
    (tmp_path / "sitecustomize.py").write_text(f"import onnxruntime as ort{FAULTS[fault]}")
    monkeypatch.syspath_prepend(tmp_path)  # the trial's process inherits it
    monkeypatch.setattr(plugins, "_try", cache(plugins._try.__wrapped__))
    with pytest.raises(ProviderError, match=r"computes wrongly.*devices here are \['cpu'\]"):
        learner(device="webgpu").fit(X, Y)


def test_auto_takes_hardware_only():
    is_software = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER" in os.environ
    assert resolve_device("auto").is_host == is_software
    assert sys.platform != "linux" or trial.vulkan_has_hardware() != is_software


@pytest.mark.skipif(sys.platform != "linux", reason="the driver is hidden from Vulkan's loader")
def test_without_an_adapter_there_is_advice_and_a_clean_exit(tmp_path):
    script = """if True:
        from onnxcustom.exceptions import ProviderError
        from onnxcustom.runtime import resolve_device
        try:
            resolve_device("webgpu")
        except ProviderError as error:
            print(error)"""
    hidden = dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"], str(tmp_path / "none.json"))
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | hidden)
    assert b"did not start" in output and b"needs a GPU and its driver" in output
