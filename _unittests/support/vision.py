"""Small convolutional architectures. Each gives (batch, 3), but for those that give images."""

import torch
from torch import nn
from torch.nn import functional as F


class ConvNorm(nn.Sequential):
    """A convolution and its batch normalisation, which exporters fold into one."""

    def __init__(self, a, b, kernel=3, stride=1, groups=1):
        conv = nn.Conv2d(a, b, kernel, stride, kernel // 2, groups=groups, bias=False)
        super().__init__(conv, nn.BatchNorm2d(b))

    def fold(self):
        self[0], self[1] = nn.utils.fuse_conv_bn_eval(*self), nn.Identity()


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Gated(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x)


def pooled_head(width):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 3))


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.AvgPool2d(2), nn.Conv2d(4, 5, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(20, 3), nn.LogSoftmax(1)),
    )


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1))
        self.stem = nn.Sequential(ConvNorm(3, 4), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block = Residual(ConvNorm(4, 4), nn.ReLU(), ConvNorm(4, 4))
        self.down, self.skip = ConvNorm(4, 6, stride=2), ConvNorm(4, 6, 1, stride=2)
        self.head = pooled_head(6)

    def forward(self, x):
        x = self.block(self.stem((x - self.mean) / self.std)).relu()
        return self.head((self.down(x) + self.skip(x)).relu())


def mobilenet():
    excite = Gated(
        nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 3, 1), nn.SiLU(), nn.Conv2d(3, 8, 1), nn.Hardsigmoid()
    )
    block = Residual(
        *(ConvNorm(4, 8, 1), nn.ReLU6(), ConvNorm(8, 8, groups=8), nn.Hardswish()),
        *(excite, ConvNorm(8, 4, 1)),
    )
    return nn.Sequential(ConvNorm(3, 4, stride=2), nn.Hardswish(), block, pooled_head(4))


class DenseNet(nn.Module):
    """Its normalisations come before the convolutions, so they stay in the graph."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(n), nn.PReLU(n), nn.Conv2d(n, 2, 3, padding=1))
            for n in (3, 5)
        )
        self.head = pooled_head(7)

    def forward(self, x):
        for layer in self.layers:
            x = torch.cat([x, layer(x)], 1)
        return self.head(x)


class ConvNeXt(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.mix = nn.Conv2d(3, 6, 2, 2), nn.Conv2d(6, 6, 3, padding=1, groups=6)
        self.mlp = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 6))
        self.gamma, self.head = nn.Parameter(torch.ones(6)), nn.Linear(6, 3)

    def forward(self, x):
        x = self.stem(x)
        x = x + (self.gamma * self.mlp(self.mix(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return self.head(x.mean((2, 3)))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU())
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(4, 6, 3, padding=1), nn.ELU())
        self.up, self.last = nn.ConvTranspose2d(6, 4, 2, 2), nn.Conv2d(14, 3, 1)

    def forward(self, x):
        skip = self.first(x)
        low = self.middle(skip)
        smooth = F.interpolate(low, scale_factor=2, mode="bilinear")
        return self.last(torch.cat([skip, self.up(low), smooth], 1))


def super_resolution():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(4, 12, 3, padding=1), nn.PixelShuffle(2)),
    )


def style_transfer():
    return nn.Sequential(
        *(nn.ReplicationPad2d(1), nn.Conv2d(3, 4, 3, 2), nn.InstanceNorm2d(4, affine=True)),
        *(nn.Mish(), nn.Upsample(scale_factor=2), nn.ConvTranspose2d(4, 3, 3, padding=1)),
    )


def video():
    return nn.Sequential(
        *(nn.Conv3d(2, 4, 3, (1, 2, 2), 1), nn.ReLU(), nn.MaxPool3d((2, 1, 1))),
        *(nn.Conv3d(4, 4, (1, 2, 2), groups=2), nn.AvgPool3d(2), nn.Flatten(), nn.Linear(4, 3)),
    )


class WaveNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv1d(4, 8, 2, dilation=d) for d in (1, 2, 4))
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        for layer in self.layers:
            signal, gate = layer(F.pad(x, (layer.dilation[0], 0))).chunk(2, 1)
            x = x + signal.tanh() * gate.sigmoid()
        return self.head(x[:, :, -1])


class SpatialTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.flow, self.head = nn.Conv2d(3, 2, 3, 2), nn.Linear(27, 3)

    def forward(self, x):
        grid = self.flow(x).tanh().permute(0, 2, 3, 1)
        return self.head(F.grid_sample(x, grid, align_corners=False).flatten(1))
