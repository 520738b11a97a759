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


def normalised(before: int, after: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


def classifier(channels: int, case: Case) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, case.classes)]


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        first, second = normalised(before, after, 3, stride), normalised(after, after, 3)
        self.body = nn.Sequential(first, nn.ReLU(inplace=True), second)
        self.skip = nn.Identity() if stride == 1 else normalised(before, after, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.body(x) + self.skip(x)).relu_()


def resnet(case: Case) -> nn.Module:
    """ResNet-8."""
    stem = normalised(3, 16, 3), nn.ReLU(inplace=True)
    return nn.Sequential(*stem, Block(16, 16), Block(16, 32), Block(32, 64), *classifier(64, case))


def resnet18(case: Case) -> nn.Module:
    stem = normalised(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    blocks = (Block(*pair) for pair in pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512]))
    return nn.Sequential(*stem, *blocks, *classifier(512, case))


def clipped(*arguments: int) -> list[nn.Module]:
    return [normalised(*arguments), nn.ReLU6(inplace=True)]


class InvertedBlock(nn.Module):
    def __init__(self, before: int, after: int, stride: int, expansion: int) -> None:
        super().__init__()
        wide = before * expansion
        widen = clipped(before, wide, 1) if expansion > 1 else []
        depthwise = clipped(wide, wide, 3, stride, wide)
        self.body = nn.Sequential(*widen, *depthwise, normalised(wide, after, 1))
        self.has_skip = (before, stride) == (after, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.body(x) if self.has_skip else self.body(x)


def mobilenet(case: Case) -> nn.Module:
    """MobileNetV2, without dropout."""
    layers, before = [*clipped(3, 32, 3, 2), InvertedBlock(32, 16, 1, 1)], 16
    stages = (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for after, count, stride in stages:
        layers.append(InvertedBlock(before, after, stride, 6))
        layers += [InvertedBlock(after, after, 1, 6) for _ in range(count - 1)]
        before = after
    return nn.Sequential(*layers, *clipped(before, 1280, 1), *classifier(1280, case))


class LSTM(nn.Module):
    """Classifies a sequence by its last output."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.layers = nn.LSTM(case.shape[-1], case.hidden[0], len(case.hidden), batch_first=True)
        self.head = nn.Linear(case.hidden[0], case.classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(x)[0][:, -1])


def adapted(model: nn.Module) -> nn.Module:
    """With PEFT's adapters on every dense layer but the output."""
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))


class MiniLM(nn.Module):
    """Mean pooling and a new head. Dropout is off, since the ONNX file has none."""

    def __init__(self, case: Case, folder: str) -> None:
        from transformers import BertModel

        super().__init__()
        trunk = BertModel.from_pretrained(folder, add_pooling_layer=False)
        trunk.requires_grad_(case.trains == "all")
        self.trunk = (adapted(trunk) if case.trains == "lora" else trunk).eval()
        self.head = nn.Linear(384, case.classes)
        nn.init.xavier_uniform_(self.head.weight)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        mask = ids != 0  # the padding's id
        states = self.trunk(ids, mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


class SmolLM2(nn.Module):
    """Gives a row of logits for each position. No token sees the padding, which is after it."""

    def __init__(self, case: Case, folder: str) -> None:
        from transformers import LlamaForCausalLM

        super().__init__()
        model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
        if case.recompute:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        self.model = adapted(model).train()  # it has no dropout

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, use_cache=False).logits.flatten(0, 1)


def build(case: Case, folder: str = "") -> nn.Module:
    """Normalisations are in training mode."""
    torch.manual_seed(0)
    if folder:
        return (SmolLM2 if case.kind == "language" else MiniLM)(case, folder)
    named = {"cnn": cnn, "resnet": resnet, "resnet18": resnet18, "mobilenet": mobilenet}
    return {**named, "lstm": LSTM}.get(case.network, mlp)(case)


if __name__ == "__main__":
    case = CASES[sys.argv[1]]
    torch.onnx.export(
        build(case),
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
