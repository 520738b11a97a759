"""Memory maps, DataFrames and Dask arrays are never copied whole."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from onnxcustom import MLP
from onnxcustom.compiler import evaluator
from onnxcustom.data.rows import Rows
from onnxcustom.data.splitting import hold_out

from support.fitting import classifier, close, labels, regressor, same_weights
from support.memory import traced_peak

ROWS, COLUMNS = 21_000, 200
SMALL = MLP((2,))
QUICK = {"batch_size": 500, "max_iter": 1, "shuffle": True, "learning_rate": 1e-3}
X = np.random.default_rng(0).normal(size=(50, 6))
Y = labels(50)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that data which is quick to train on is many times the size of a chunk."""
    monkeypatch.setattr(evaluator, "CHUNK_ELEMENTS", 1 << 17)


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "X.npy"
    np.save(path, np.random.default_rng(0).random((ROWS, COLUMNS)))
    yield np.load(path, mmap_mode="r")
    path.unlink()


@pytest.fixture(scope="module")
def narrow_model():
    """It is float32, so that float64 data has to be cast."""
    sample = np.eye(3, COLUMNS, dtype=np.float32)
    return classifier(SMALL).fit(sample, [0, 1, 2]).to_onnx()


def in_blocks(array):
    """Unlike ``from_array``, which makes views, it allocates each block when it is computed."""
    blocks = da.from_array(array, (ROWS // 21, -1), name=False) * 1
    blocks[:1].compute()  # Dask's first computation imports a good deal
    return blocks


LAYOUTS = {
    "frame": lambda X: pd.DataFrame(X, copy=False),
    "reversed": lambda X: X[::-1, ::-1],
    "fortran": lambda X: X.reshape(COLUMNS, ROWS).T,
    "mixed frame": lambda X: pd.DataFrame(X, copy=False).astype({0: "f", 5: bool}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fit_and_predict_hold_a_bounded_part(mapped, narrow_model, layout):
    data, y = LAYOUTS[layout](mapped), labels(ROWS)
    found, expected = (classifier(narrow_model, early_stopping=True, **QUICK) for _ in range(2))
    assert traced_peak(lambda: found.fit(data, y).predict(data)) < mapped.nbytes * 0.4
    copied = np.array(data, np.float32, order="C")
    same_weights(found.weights_, expected.fit(copied, y).weights_)
    close(found.predict_proba(data), expected.predict_proba(copied))


def test_many_rows_are_split_by_class_a_stretch_at_a_time():
    y = np.arange(300_000) // 100_000
    training, validation = hold_out(Rows({"y": y}, {}), 0.1, 0, y)
    assert np.array_equal(np.sort(np.r_[training.subset, validation.subset]), np.arange(len(y)))
    assert np.bincount(y[validation.subset]).tolist() == [10_000] * 3


def test_a_dask_array_is_held_a_block_at_a_time(mapped):
    data, y, learner = in_blocks(mapped), labels(ROWS), classifier(SMALL, **QUICK)
    assert traced_peak(lambda: learner.fit(data, y)) < mapped.nbytes * 0.4


@pytest.mark.parametrize(
    "params", [{}, {"early_stopping": True, "class_weight": "balanced"}, {"optimizer": "lbfgs"}]
)
def test_dask_arrays_train_as_numpy_arrays_do(params):
    weights, blocks = np.arange(50) % 3 + 1, da.from_array(X, ((7, 0, 30, 13), (2, 4)))
    found = classifier(SMALL, **params).fit(blocks, da.from_array(Y, 9), da.from_array(weights))
    expected = classifier(SMALL, **params).fit(X, Y, weights)
    same_weights(found.weights_, expected.weights_, 1e-9)
    close(found.predict_proba(blocks), expected.predict_proba(X), 1e-9)


def test_sparse_dask_blocks():
    blocks = da.from_array(X, (20, -1)).map_blocks(sparse.csr_matrix)
    same_weights(classifier(SMALL).fit(blocks, Y).weights_, classifier(SMALL).fit(X, Y).weights_)


def test_a_shuffled_epoch_reads_each_block_once_and_takes_each_row_once():
    reads = []

    def note(block, block_id):
        reads.append(block_id[0])
        return block

    blocks = da.from_array(X, (5, -1)).map_blocks(note, meta=X[:0])
    learner = regressor(SMALL, learning_rate=0.0, shuffle=True, max_iter=3).fit(blocks, Y)
    # The check for NaN is a pass too, and standardizing takes two.
    assert len(reads) <= 10 * (3 + 1 + 2) + 1
    assert reads[-10:] != sorted(reads[-10:])
    close(learner.loss_curve_, np.full(3, np.mean((learner.predict(X) - Y) ** 2) / Y.var()), 1e-9)


def test_a_dask_array_is_checkpointed_as_its_numbers(tmp_path):
    classifier(SMALL, checkpoint=tmp_path, max_iter=1).fit(da.from_array(X, 20), Y)
    resumed = classifier(SMALL, checkpoint=tmp_path).fit(X, Y)
    same_weights(resumed.weights_, classifier(SMALL).fit(X, Y).weights_)


def test_bad_dask_arrays():
    blocks = da.from_array(X, 20)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        classifier(SMALL).fit(blocks[blocks[:, 0] > 0], Y)
    with pytest.raises(ValueError, match="contains NaN"):
        classifier(SMALL).fit(da.where(blocks == X[-1, -1], np.nan, blocks), Y)
