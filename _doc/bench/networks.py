"""The cases' models in PyTorch. Run as a script, it exports one: ``networks.py CASE FILE``."""

import sys
from itertools import pairwise

import torch
from cases import CASES, Case
from torch import nn


def mlp(case: Case) -> nn.Module:
    layers = []
    for fan_in, fan_out in pairwise(case.layers):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
        bound = (6 / (fan_in + fan_out)) ** 0.5
        for parameter in layers[-2].parameters():
            nn.init.uniform_(parameter, -bound, bound)
    return nn.Sequential(*layers[:-1])


def cnn(case: Case) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, case.classes)),
    )


def normalised(before: int, after: int, kernel: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        first, second = normalised(before, after, 3, stride), normalised(after, after, 3)
        self.body = nn.Sequential(first, nn.ReLU(), second)
        self.skip = nn.Identity() if stride == 1 else normalised(before, after, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(x) + self.skip(x))


def resnet(case: Case) -> nn.Module:
    """ResNet-8, with its normalisations in training mode."""
    return nn.Sequential(
        *(normalised(3, 16, 3), nn.ReLU(), Block(16, 16), Block(16, 32), Block(32, 64)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, case.classes)),
    )


class Adapted(nn.Module):
    """LoRA of rank 8 and alpha 16."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer = layer
        self.down = nn.Linear(layer.in_features, 8, bias=False)
        self.up = nn.Linear(8, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x) + self.up(2 * self.down(x))


class MiniLM(nn.Module):
    """Mean pooling and a new head. Dropout is off, since the ONNX file has none."""

    def __init__(self, case: Case, folder: str) -> None:
        from transformers import BertModel

        super().__init__()
        self.trunk = BertModel.from_pretrained(folder, add_pooling_layer=False).eval()
        self.trunk.requires_grad_(case.name == "minilm")
        if case.name == "minilm-lora":
            for parent in list(self.trunk.modules()):
                for name, child in parent.named_children():
                    if isinstance(child, nn.Linear):
                        setattr(parent, name, Adapted(child))
        self.head = nn.Linear(384, case.classes)
        nn.init.xavier_uniform_(self.head.weight)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.trunk(ids, torch.ones_like(ids)).last_hidden_state.mean(1))


def build(case: Case, file: str) -> nn.Module:
    torch.manual_seed(0)
    if case.kind == "text":
        return MiniLM(case, file)
    return {"cnn": cnn, "resnet": resnet}.get(case.name, mlp)(case)


if __name__ == "__main__":
    case = CASES[sys.argv[1]]
    torch.onnx.export(
        build(case, ""),
        (torch.zeros(2, *case.shape),),
        sys.argv[2],
        input_names=["X"],
        output_names=["logits"],
        dynamic_axes={"X": {0: "N"}, "logits": {0: "N"}},
        training=torch.onnx.TrainingMode.TRAINING,
        do_constant_folding=False,
        opset_version=17,
        dynamo=False,
    )
