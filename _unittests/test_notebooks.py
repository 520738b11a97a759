"""The notebooks, and what a fit shows in one, under a real kernel.

Run as a script, this stores fresh outputs in the notebooks.
"""

import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

FOLDER = Path(__file__).parents[1] / "_doc/notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


def execute(notebook, **options):
    # A kernel that knows of pytest no longer sends file descriptor 2 to its cells.
    env = {key: value for key, value in os.environ.items() if key != "PYTEST_CURRENT_TEST"}
    client = NotebookClient(
        notebook,
        timeout=600,
        record_timing=False,
        coalesce_streams=True,
        store_widget_state=False,
        **options,
    )
    return client.execute(env=env | {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"})


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def printed(notebook, stream):
    return "".join(output.text for output in outputs(notebook) if output.get("name") == stream)


def pictures(notebook):
    kinds = [kind for output in outputs(notebook) for kind in output.get("data", ())]
    return [kind for kind in kinds if kind.startswith("image/")]


def scores(name):
    """Run a notebook, and give the numbers that it prints after a colon."""
    stored, fresh = (nbformat.read(FOLDER / f"{name}.ipynb", 4) for _ in range(2))
    assert pictures(execute(fresh)) == pictures(stored) != []
    assert "onnx" not in printed(fresh, "stderr")
    return [float(number) for number in re.findall(r": (\d\.\d+)", printed(fresh, "stdout"))]


def test_first_steps():
    old_before, new_before, old_after, new_after = scores("first_steps")
    assert new_before < 0.6 and min(old_before, old_after, new_after) > 0.94


def test_transformer():
    head_alone, with_adapters = scores("transformer")
    assert 0.55 < head_alone < with_adapters - 0.1


def test_detection():
    before, after = scores("detection")
    assert before < 0.1 < 0.5 < after


def test_custom_components():
    squared_error, cauchy = scores("custom_components")
    assert cauchy < 0.1 < 0.5 < squared_error


CELLS = {
    "setup": """
import sys, threading, numpy as np, onnx, onnxruntime
from onnxcustom import OnnxRegressor, describe
noisy = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 21]>
    g (float[N,2] x) => (float[N,1] y) <float[2,1] w = {1, 2}, float unused = {0}> {
        y = MatMul(x, w)
    }''')
X, y = np.eye(2), np.ones(2)
learner = OnnxRegressor(noisy, max_iter=3, tol=None, verbose=1)
""",
    "quiet": "describe(noisy); OnnxRegressor(noisy, tol=None).fit(X, y).predict(X);",
    "with ipywidgets": "import ipywidgets; learner.fit(X, y, X_val=X, y_val=y);",
    "without": "sys.modules['ipywidgets'] = None; learner.fit(X, y, X_val=X, y_val=y);",
    "runtime alone": """
heard, write = threading.Event(), sys.stderr.write  # a thread of the kernel reads descriptor 2
sys.stderr.write = lambda text: (write(text), "control" in text and heard.set())
noisy.graph.initializer[1].name = "control"
onnxruntime.InferenceSession(noisy.SerializeToString())
assert heard.wait(60)
""",
}


@pytest.fixture(scope="module")
def shown():
    """The outputs of each of `CELLS`."""
    cells = execute(new_notebook(cells=list(map(new_code_cell, CELLS.values())))).cells
    return {name: cell.outputs for name, cell in zip(CELLS, cells)}


@pytest.mark.parametrize("cell", ["with ipywidgets", "without"])
def test_the_bar_is_one_output_that_is_kept(shown, cell):
    settings, bar = shown[cell]
    assert settings.text.startswith("optimizer=")
    bar = bar.data
    status = r"\d\d:\d\d<00:00, loss=[\d.]+, val_loss=[\d.]+, rate=[\d.e-]+"
    assert re.fullmatch(f"epoch 3/3 100% {status}", bar["text/plain"])
    assert '<progress value="3" max="3"' in bar["text/html"] and "&lt;00:00" in bar["text/html"]


def test_the_runtime_is_silent_though_by_itself_it_is_not(shown):
    assert shown["setup"] == shown["quiet"] == []
    (noise,) = shown["runtime alone"]
    assert "[W:onnxruntime" in noise.text and "unused" not in noise.text


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_stored_outputs_are_of_one_clean_run(path):
    notebook = nbformat.read(path, 4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)) and not printed(notebook, "stderr")
    assert not re.search(r"site-packages|\.cache/|widget", path.read_text())


if __name__ == "__main__":
    for path in NOTEBOOKS:
        notebook = execute(nbformat.read(path, 4))
        for cell in notebook.cells:
            if cell.cell_type == "code":  # other libraries' warnings hold this machine's paths
                cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        nbformat.write(notebook, path)
