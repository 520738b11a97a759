"""OrtModule under DistributedDataParallel, and without PyTorch."""

import copy
import importlib
import os
import subprocess
import sys
from datetime import timedelta

import pytest


def test_distributed_data_parallel(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path / "store"], env=environment)
        for rank in range(2)
    ]
    try:
        assert [process.wait(300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()


def test_without_pytorch_the_import_says_what_to_install(monkeypatch):
    module = importlib.import_module("onnxcustom.integrations.torch")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"needs torch\. Run: pip install torch onnxscript"):
        importlib.reload(module)


def train_as_one_rank(rank, store):
    """Ranks start from different weights and rows; each compares OrtModule with eager PyTorch."""
    import torch
    from torch import distributed, nn

    from onnxcustom.integrations.torch import OrtModule

    distributed.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=240), world_size=2, rank=rank
    )
    torch.manual_seed(rank)
    eager = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))
    wrapped, batches = OrtModule(copy.deepcopy(eager)), torch.randn(3, 8, 4)
    for module in (eager, wrapped):
        parallel = nn.parallel.DistributedDataParallel(module)
        optimizer = torch.optim.SGD(parallel.parameters(), 0.1)
        for x in batches:
            optimizer.zero_grad()
            (parallel(x) - x[:, :1]).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(wrapped.state_dict(), eager.state_dict())
    assert wrapped.n_exports == 1
    own = nn.utils.parameters_to_vector(wrapped.parameters()).detach()
    both = [torch.empty_like(own) for _ in range(2)]
    distributed.all_gather(both, own)
    assert both[0].equal(both[1])
    distributed.destroy_process_group()


if __name__ == "__main__":
    train_as_one_rank(int(sys.argv[1]), sys.argv[2])
