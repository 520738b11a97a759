"""The names of modules, read from exports, against those that PyTorch gives."""

import onnx
import pytest
import torch
from torch import nn

from onnxcustom.frontend.modules import modules_of

from support import deployed


def widths_of(module):
    return {k: m.out_features for k, m in module.named_modules() if isinstance(m, nn.Linear)}


def names_in(model):
    found = [module.name for modules in modules_of(model).values() for module in modules]
    return sorted(name for name in found if "embed" not in name)


@pytest.mark.parametrize("made", [deployed.exported_bert, deployed.optimized_bert])
def test_bert(made):
    assert names_in(made()) == sorted(widths_of(deployed.bert()))


def test_the_builders_joined_projections_are_llamas_three():
    model = onnx.load(deployed.llama_by_genai("int4") / "model.onnx")
    assert names_in(model) == sorted(widths_of(deployed.llama()))
    joined = next(modules for modules in modules_of(model).values() if len(modules) > 1)
    assert [m.columns(128) for m in joined] == [slice(0, 64), slice(64, 96), slice(96, 128)]


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4, bias=False)))
        self.parts = nn.ModuleDict({"never_called": nn.ModuleDict({"out": nn.Linear(4, 2)})})

    def forward(self, x):
        return self.parts.never_called.out(self.body(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_containers(tmp_path, dynamo):
    module, path = Nested().eval(), tmp_path / "model.onnx"
    torch.onnx.export(module, (torch.ones(2, 3, 4),), path, dynamo=dynamo, verbose=False)
    assert names_in(onnx.load(path)) == sorted(widths_of(module))
