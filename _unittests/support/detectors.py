"""Tiny detectors with the head of each family, pictures of squares, and the losses in PyTorch."""

import io
import math
import warnings
from functools import cache

import numpy as np
import onnx
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

STRIDES, ANCHORS, BINS = (8, 16), (((10, 13), (22, 17)), ((30, 41), (52, 45))), 8
FAMILIES = ("v5", "v8", "v26", "x")
NAMES = ["cat", "dog", "owl"]
COLOURS = {"red": (230, 30, 30), "blue": (30, 30, 230)}


class Detector(nn.Module):
    """`ending` is "dense", "top", "nms", "padded" (a table), "raw" (YOLOX) or "levels" (YOLOv5)."""

    def __init__(self, family, ending="dense", n_classes=3):
        super().__init__()
        torch.manual_seed(0)
        self.family, self.ending, self.n_classes = family, ending, n_classes
        layers = (nn.Conv2d(a, b, 3, 2, 1) for a, b in ((3, 8), (8, 12), (12, 16), (16, 16)))
        self.trunk = nn.ModuleList(layers)
        for layer in self.trunk:
            nn.init.kaiming_normal_(layer.weight)
        widths = {
            "v5": [2 * (5 + n_classes)],
            "v8": [4 * BINS, n_classes],
            "v26": [4, n_classes],
            "x": [4, 1, n_classes],
        }[family]
        self.heads = nn.ModuleList(
            nn.ModuleList(nn.Conv2d(16, n, 3, padding=1) for n in widths) for _ in STRIDES
        )
        for level in self.heads:
            level[0].bias.data += float(family == "v26")
            level[-1].bias.data -= float(family != "v5")

    def raw(self, x):
        maps, x = [], x / 255 if self.family == "x" else x
        for layer in self.trunk:
            maps.append(x := F.silu(layer(x)))
        return [[layer(x) for layer in level] for level, x in zip(self.heads, maps[2:])]

    def cells(self, x):
        """Each tensor as (rows, cells, channels)."""
        levels = []
        for stride, anchors, maps in zip(STRIDES, ANCHORS, self.raw(x)):
            rows, _, height, width = maps[0].shape
            ys, xs = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
            grid = torch.stack([xs, ys], -1).reshape(1, -1, 2).float()
            raw, *others = (m.flatten(2).transpose(1, 2) for m in maps)
            if self.family == "v5":
                both = raw.reshape(rows, -1, 2, 5 + self.n_classes).transpose(1, 2).flatten(1, 2)
                raw, *others = both.split([4, 1, self.n_classes], -1)
                sizes = torch.cat([grid * 0 + torch.tensor(a) for a in anchors], 1)
                grid, s = torch.cat([grid, grid], 1), raw.sigmoid()
                centre, size = (2 * s[..., :2] - 0.5 + grid) * stride, (2 * s[..., 2:]) ** 2 * sizes
            elif self.family == "x":
                centre, size = (raw[..., :2] + grid) * stride, raw[..., 2:].exp() * stride
            else:
                d = raw
                if self.family == "v8":
                    d = raw.reshape(rows, -1, 4, BINS).softmax(-1) @ torch.arange(BINS).float()
                centre = (grid + 0.5 + (d[..., 2:] - d[..., :2]) / 2) * stride
                size = (d[..., :2] + d[..., 2:]) * stride
            points = torch.cat([(grid + 0.5) * stride, grid[..., :1] * 0 + stride], -1)
            levels.append([points, centre, size, raw, *others])
        return [torch.cat(parts, 1) for parts in zip(*levels)]

    def forward(self, x):
        _, centre, size, raw, *logits = self.cells(x)
        scores = [z.sigmoid() for z in logits]
        dense = torch.cat([raw, *scores] if self.ending == "raw" else [centre, size, *scores], -1)
        corners = torch.cat([centre - size / 2, centre + size / 2], -1)
        if self.ending == "top":
            top, places = scores[0].flatten(1).topk(20)
            boxes = corners.gather(1, (places // self.n_classes)[..., None].expand(-1, -1, 4))
            return torch.cat([boxes, top[..., None], (places % self.n_classes)[..., None]], -1)
        if self.ending == "nms":
            return Suppress.apply(corners, scores[-1].transpose(1, 2))
        if self.ending == "padded":
            top, columns = scores[0][0].max(-1, keepdim=True)
            kept = Suppress.apply(corners, top.T[None])[:, 2]
            rows = torch.cat([corners[0], top, columns.float()], -1)[kept]
            return torch.cat([rows, torch.zeros(100, 6)])[None, :100]
        if self.ending == "levels":
            grids = (m.unflatten(1, (2, -1)).permute(0, 1, 3, 4, 2) for (m,) in self.raw(x))
            return dense, *grids
        return dense if len(scores) == 2 else dense.transpose(1, 2)


class Suppress(torch.autograd.Function):
    """Gives only the places that NMS keeps, which is no format that can be rebuilt."""

    @staticmethod
    def forward(ctx, boxes, scores):
        return torch.zeros(1, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(g, boxes, scores):
        limits = (g.op("Constant", value_t=torch.tensor([x])) for x in (100, 0.5, 0.25))
        return g.op("NonMaxSuppression", boxes, scores, *limits)


@cache
def _exported(family, ending, n_classes, is_free, opset):
    file, made = io.BytesIO(), Detector(family, ending, n_classes)
    free = {"images": {0: "batch", 2: "height", 3: "width"}} if is_free else None
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            *(made, torch.zeros(1, 3, 64, 64), file),
            **{"input_names": ["images"], "output_names": ["output0"], "dynamo": False},
            **{"opset_version": opset, "dynamic_axes": free},
        )
    return file.getvalue()


def export(family, ending="dense", n_classes=3, *, is_free=False, opset=17, names=NAMES):
    model = onnx.load_from_string(_exported(family, ending, n_classes, is_free, opset))
    if names and family != "x":
        facts = {"names": repr(dict(enumerate(names[:n_classes])))}
        facts |= {} if family == "v5" else {"task": "detect", "imgsz": "[64, 64]"}
        onnx.helper.set_model_props(model, facts)
    return model


def squares(count, shape=(64, 64), seed=0):
    """Red and blue boxes on noise, one in each half of a picture at most."""
    rng, X, y = np.random.default_rng(seed), [], []
    for _ in range(count):
        X.append(picture := rng.integers(100, 130, (*shape, 3), np.uint8))
        y.append(row := {"boxes": [], "labels": []})
        for half in rng.permutation(2)[: rng.choice(3, p=[0.1, 0.3, 0.6])]:
            width, height = rng.integers(shape[1] // 4, shape[1] * 3 // 8, 2).tolist()
            left = int(half * shape[1] // 2 + rng.integers(shape[1] // 2 - width))
            top, label = int(rng.integers(shape[0] - height)), str(rng.choice(list(COLOURS)))
            picture[top : top + height, left : left + width] = COLOURS[label]
            row["boxes"].append([left, top, left + width, top + height])
            row["labels"].append(label)
    return X, y


def save_data_set(folder, counts=(48, 16)):
    """Write `squares` as a YOLO data set."""
    for seed, (split, count) in enumerate(zip(("train", "val"), counts)):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for i, (picture, row) in enumerate(zip(*squares(count, (96, 128), seed))):
            Image.fromarray(picture).save(folder / f"images/{split}/{i}.png")
            lines = [
                f"{list(COLOURS).index(label)} {(a + c) / 256} {(b + d) / 192} "
                f"{(c - a) / 128} {(d - b) / 96}"
                for (a, b, c, d), label in zip(row["boxes"], row["labels"])
            ]
            (folder / f"labels/{split}/{i}.txt").write_text("\n".join(lines))
    (folder / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [red, blue]\n")


def as_given(family, X):
    x = torch.from_numpy(np.stack(X)).permute(0, 3, 1, 2).float()
    return x.flip(1) if family == "x" else x / 255


def iou_of(a, b):
    shared = (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).relu()
    area, other = ((x[..., 2:] - x[..., :2]).relu().prod(-1) for x in (a, b))
    return shared.prod(-1) / (area + other - shared.prod(-1))


def complete_iou(a, b):
    iou, hull = iou_of(a, b), torch.maximum(a[2:], b[2:]) - torch.minimum(a[:2], b[:2])
    slants = [torch.atan2(*(x[2:] - x[:2]).clamp(min=0.01)) for x in (a, b)]
    v = (2 / math.pi * (slants[0] - slants[1])) ** 2
    gap = (a[:2] + a[2:] - b[:2] - b[2:]) / 2
    return iou - gap.square().sum() / hull.square().sum() - v * (v / (1 - iou + v)).detach()


def assigned(points, corners, scores, boxes, columns, count):
    """Map each cell that answers for a box to that box and to its weight."""
    wishes = {}
    for k, (box, column) in enumerate(zip(boxes, columns)):
        reach = (box[2:] - box[:2]).clamp(min=8.008) / 2
        inside = ((points[:, :2] - (box[:2] + box[2:]) / 2).abs() < reach).all(1)
        iou = iou_of(corners, box).clamp(min=0.01)
        fit = scores[:, column].sqrt() * iou**6
        for cell in sorted(inside.nonzero()[:, 0].tolist(), key=lambda i: -fit[i])[:count]:
            wishes.setdefault(cell, []).append((float(iou[cell]), -k, float(fit[cell])))
    won = {cell: max(rivals) for cell, rivals in wishes.items()}
    found = {}
    for cell, (_, k, fit) in won.items():
        own = [x for x in won.values() if x[1] == k]
        found[cell] = -k, fit / max(x[2] for x in own) * max(x[0] for x in own)
    return found


def loss_of(made, X, y, classes):
    """The loss of a batch, a box and a cell at a time."""
    (points,), centre, size, raw, *logits = made.cells(as_given(made.family, X))
    corners = torch.cat([centre - size / 2, centre + size / 2], -1)
    scores = math.prod(z.sigmoid() for z in logits).detach()
    bce, whole, mass = F.binary_cross_entropy_with_logits, 0, 0
    for i, row in enumerate(y):
        boxes = torch.tensor(row["boxes"]).float().reshape(-1, 4)
        columns = torch.tensor([classes.index(label) for label in row["labels"]])
        crowd = torch.tensor(row.get("crowd", [False] * len(boxes)), dtype=bool)
        counts, wanted = torch.ones_like(scores[i]), torch.zeros_like(scores[i])
        for box, column in zip(boxes[crowd], columns[crowd]):
            counts[((points[:, :2] > box[:2]) & (points[:, :2] < box[2:])).all(1), column] = 0
        boxes, columns, count = boxes[~crowd], columns[~crowd], 1 if made.ending == "top" else 10
        cells = assigned(points, corners[i].detach(), scores[i], boxes, columns, count)
        for cell, (k, weight) in cells.items():
            wanted[cell, columns[k]], counts[cell, columns[k]] = weight, 1
            own = 7.5 * (1 - complete_iou(corners[i, cell], boxes[k]))
            point, stride = points[cell, :2], points[cell, 2]
            sides = torch.cat([point - boxes[k, :2], boxes[k, 2:] - point]) / stride
            if made.family == "v8":
                bins, sides = raw[i, cell].reshape(4, BINS), sides.clamp(0, BINS - 1.0001)
                low, high = (
                    F.cross_entropy(bins, sides.long() + n, reduction="none") for n in (0, 1)
                )
                own = own + 1.5 * (low * (1 - sides.frac()) + high * sides.frac()).mean()
            elif made.family == "v26":
                own = own + 0.15 * F.l1_loss(raw[i, cell], sides)
            else:
                own = own + 0.5 * bce(logits[1][i, cell], wanted[cell].sign(), reduction="sum")
            whole, mass = whole + weight * own, mass + weight
        if len(logits) == 2:
            wanted = wanted.sum(1, keepdim=True)
            counts = counts.amin(1, keepdim=True).maximum(wanted.sign())
        whole, mass = whole + 0.5 * bce(logits[0][i], wanted, counts, reduction="sum"), mass + 0.1
    return whole / mass
