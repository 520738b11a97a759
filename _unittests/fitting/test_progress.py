"""The bar in a terminal. test_notebooks.py has it in a kernel."""

import os
import pty
import re
import termios
import threading
from contextlib import redirect_stderr, suppress

import pytest
from tqdm import tqdm

from onnxcustom import MLP, OnnxRegressor

from support import normal

X, Y = normal(12, 3), normal(12)
BATCHES = [(X[i : i + 3], Y[i : i + 3]) for i in range(0, 12, 3)]


def learner(**params):
    return OnnxRegressor(
        MLP(()), **{"learning_rate": 1e-3, "max_iter": 3, "tol": None, "verbose": 1} | params
    )


def frames_on_a_terminal(columns):
    """What a fit draws, and the fields that should end its last frame."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24 if columns else 0, columns))
    shown = b""
    with os.fdopen(terminal, "w", encoding="utf-8") as file, redirect_stderr(file):
        last = learner(random_state=0).fit(X, Y, X_val=-X, y_val=Y).history_[-1]
    with suppress(OSError):  # how Linux says that all has been read
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    settings, _, shown = shown.partition(b"\n")
    assert settings.startswith(b"optimizer=") and shown.count(b"\n") == 1
    fields = [f"loss={last['loss']:.4g},", f"val_loss={last['val_loss']:.4g},", "rate=0.001"]
    return shown.decode().strip().split("\r"), fields


def test_one_line_that_fits_the_terminal():
    threads = set(threading.enumerate())
    frames, fields = frames_on_a_terminal(80)
    assert re.fullmatch(rf"epoch 3/3 100%\|█+\| \d\d:\d\d<00:00, {' '.join(fields)}", frames[-1])
    assert {len(frame) for frame in frames} <= {79, 80}
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize(("columns", "kept"), [(66, 3), (58, 2)])
def test_a_narrow_terminal_cuts_no_number(columns, kept):
    frames, fields = frames_on_a_terminal(columns)
    assert frames[-1].split()[3:] == fields[:kept] and max(map(len, frames)) <= columns


def test_a_terminal_that_tells_no_size():
    frames, fields = frames_on_a_terminal(0)
    assert frames[-1].startswith("epoch 3/3 100%|") and frames[-1].split()[-3:] == fields


def test_a_fit_that_ends_early_says_why_and_has_no_time_left(capsys):
    fitted = learner(max_iter=100, tol=1e3, n_iter_no_change=1).fit(X, Y)
    last = capsys.readouterr().err.split("\r")[-1]
    assert last.startswith(f"epoch {fitted.n_iter_}/100") and " converged, loss=" in last
    assert "<" not in last


class Unsized:
    def __iter__(self):
        return iter(BATCHES)


@pytest.mark.parametrize(
    ("batches", "first_epoch"), [(BATCHES, {12, 25, 38}), (Unsized(), set())], ids=["list", "other"]
)
def test_the_share_of_a_stream_with_or_without_a_length(batches, first_epoch, capsys, monkeypatch):
    monkeypatch.setattr(tqdm, "update", lambda bar, _: bar.refresh())  # every frame, however quick
    learner(max_iter=2).fit(batches)
    shares = [int(share) for share in re.findall(r"(\d+)%", capsys.readouterr().err)]
    assert shares == sorted(shares) and set(shares) == {0, *first_epoch, 50, 62, 75, 88, 100}
