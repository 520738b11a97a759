"""The browser example trains as Python does. `.ci/browser` installs what this needs and runs it.

The file's name keeps it out of a plain run of pytest.
"""

import json
import os
import runpy
import shutil
import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "_doc/examples/browser"


@contextmanager
def served(folder):
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


@pytest.mark.parametrize(("engine", "epochs"), [("WebAssembly", 20), ("WebGPU", 4)])
def test_the_page_trains_the_weights_that_python_does(tmp_path, engine, epochs):
    """WebGPU has a software adapter here, which is slow."""
    example, folder = runpy.run_path(EXAMPLE / "prepare.py"), tmp_path / "digits"
    learner, X, y = example["learner"].set_params(max_iter=epochs), example["X"], example["y"]
    example["prepare"](folder)
    for name in ("index.html", "node_modules"):
        (tmp_path / name).symlink_to(EXAMPLE / name)
    chromium = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert chromium, "install Chromium, or name it in the variable CHROMIUM"
    with served(tmp_path) as url:
        command = ["node", HERE / "drive.cjs", chromium, url, folder, engine]
        env = os.environ | {"NODE_PATH": str(EXAMPLE / "node_modules")}
        page = json.loads(subprocess.check_output(command, env=env, timeout=400))
    assert page["errors"] == []
    assert page["engine"] == f"Runs on {engine}."
    assert (page["kernels"] > 1000) == (engine == "WebGPU")
    assert page["bytesRead"] < 2 * (folder / "state.bin").stat().st_size, "the state came down"
    assert [request for request in page["requests"] if url not in request] == []

    trained = clone(learner).load_state(folder, X, y)
    learner.fit(X, y)
    for name, weight in learner.weights_.items():
        np.testing.assert_allclose(trained.weights_[name], weight, atol=1e-4)
    assert trained.score(example["X_test"], example["y_test"]) > (0.95 if epochs == 20 else 0.9)
    assert float(page["status"].split()[-1]) == pytest.approx(learner.loss_curve_[-1], abs=1e-4)
    assert np.corrcoef(page["heights"], np.log(learner.loss_curve_))[0, 1] < -0.9999
