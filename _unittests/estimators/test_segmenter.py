"""OnnxSegmenter, against PyTorch, transformers, scikit-learn and plain onnxruntime."""

import io
import json
import pickle
import shutil

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score
from torch.nn import functional as F

from onnxcustom import Images, LoRA, OnnxSegmenter
from onnxcustom.exceptions import CheckpointError, UnsupportedModelError

from support import normal, parse, run
from support.fitting import PLAIN, close, labels, same_weights, stored
from support.published import MODELS
from support.vision import UNet

COLOURS = np.uint8([[230, 20, 20], [20, 230, 20], [20, 20, 230], [230, 230, 20]])
RNG = np.random.default_rng


def pictures(*shape):
    return RNG(0).integers(0, 256, (*shape, 3), np.uint8)


def blocks(*shape, classes=3, side=4):
    """Masks of squares, in which every class comes up."""
    return labels(*shape, classes=classes).repeat(side, -1).repeat(side, -2).astype(np.uint8)


def model(
    ending="y = Identity(z)", width=3, x="N, 3, 8, 8", y="float[N, C, H, W]", stride=1, **more
):
    """One convolution, and this ending."""
    weights = {"w": normal(width, 3, stride, stride), "b": normal(width)}
    body = f"z = Conv<strides=[{stride}, {stride}]>(x, w, b) {ending}"
    return parse(f"g (float[{x}] x) => ({y} y) {{ {body} }}", **weights | more)


def segmenter(model, resize="auto", augment=False, **params):
    plain = Images(model, mean=0, std=1, augment=augment, resize=resize)
    return OnnxSegmenter(plain, **PLAIN | params)


def as_floats(X):
    return torch.from_numpy(X).permute(0, 3, 1, 2) / 255


def torch_loss(z, y, weights=None, is_sigmoid=False, dice=1):
    """Go through the pictures and their classes one at a time."""
    z = F.interpolate(z, y.shape[1:], mode="bilinear")
    summed = mass = 0
    for logits, mask, weight in zip(z, torch.from_numpy(y).long(), weights or [1] * len(y)):
        logits, mask = logits[:, mask != 255].T, mask[mask != 255]
        if not len(mask):
            continue
        truth = F.one_hot(mask, max(len(z[0]), 2)).float()
        if is_sigmoid:
            loss = F.binary_cross_entropy_with_logits(logits, truth[:, -len(z[0]) :])
            p = logits.sigmoid() if len(z[0]) > 1 else torch.cat([-logits, logits], 1).sigmoid()
        else:
            loss, p = F.cross_entropy(logits, mask), logits.softmax(1)
        ratios = [
            (2 * p[mask == k, k].sum() + 1) / (p[:, k].sum() + truth[:, k].sum() + 1)
            for k in mask.unique()
        ]
        summed += weight * len(mask) * (loss + dice * (1 - torch.stack(ratios).mean()))
        mass += weight * len(mask)
    return summed / mass


def torch_steps(parameters, loss_of):
    optimizer = torch.optim.SGD(parameters, 0.1)
    for rows in [slice(0, 4), slice(4, 8)] * 2:
        optimizer.zero_grad()
        loss_of(rows).backward()
        optimizer.step()


def with_holes(y):
    y = np.where(RNG(1).random(y.shape) < np.linspace(0, 0.8, len(y))[:, None, None], 255, y)
    y[1], y[2] = 255, 0
    return y.astype(np.uint8)


# The loss


@pytest.mark.parametrize("split", [{}, {"batch_size": 2, "accumulate": 2}])
def test_a_unet_takes_pytorchs_steps(split):
    torch.manual_seed(0)
    net, file = UNet(), io.BytesIO()
    torch.onnx.export(
        net, (torch.zeros(1, 3, 8, 8),), file, dynamo=False, do_constant_folding=False
    )
    X, y, weights = pictures(8, 8, 8), with_holes(labels(8, 8, 8)), [1, 2, 3, 1, 0.5, 0, 1, 2]
    fitted = segmenter(file.getvalue(), **split).fit(X, y, weights)
    torch_steps(net.parameters(), lambda i: torch_loss(net(as_floats(X[i])), y[i], weights[i]))
    same_weights(fitted.weights_, dict(net.named_parameters()))


@pytest.mark.parametrize(
    ("ending", "width", "kind"),
    [
        ("y = Identity(z)", 1, "float[N, 1, 4, 4]"),
        ("y = Sigmoid(z)", 1, "float[N, 1, 4, 4]"),
        ("y = Sigmoid(z)", 3, "float[N, 3, 4, 4]"),
        (
            "p = Sigmoid(z) one = Constant<value_ints=[1]>() y = Squeeze(p, one)",
            1,
            "float[N, 4, 4]",
        ),
        ("y = Softmax<axis=1>(z)", 4, "float[N, 4, 4, 4]"),
        ("y = Transpose<perm=[0, 2, 3, 1]>(z)", 4, "float[N, 4, 4, 4]"),
        ("t = Transpose<perm=[0, 2, 3, 1]>(z) y = Softmax(t)", 3, "float[N, 4, 4, 3]"),
        ("y = ArgMax<axis=1>(z)", 3, "int64[N, 1, 4, 4]"),
        (
            "p = Softmax<axis=1>(z) s = Constant<value_floats=[1.0, 1.0, 2.0, 2.0]>() "
            'r = Resize<mode="linear">(p, , s) y = ArgMax<axis=1, keepdims=0>(r)',
            3,
            "int64[N, 8, 8]",
        ),
    ],
)
def test_the_loss_is_on_the_upsampled_logits_behind_any_ending(ending, width, kind):
    source = model(ending, width, y=kind, stride=2)
    X, y = pictures(8, 8, 8), with_holes(labels(8, 8, 8, classes=max(width, 2)))
    fitted = segmenter(source).fit(X, y)
    own = {name: torch.tensor(w, requires_grad=True) for name, w in stored(source).items()}

    def loss(rows):
        z = F.conv2d(as_floats(X[rows]), own["w"], own["b"], 2)
        return torch_loss(z, y[rows], is_sigmoid="Sigmoid" in ending or width == 1)

    torch_steps(own.values(), loss)
    same_weights(fitted.weights_, own)
    assert np.array_equal(run(fitted.to_onnx(), {"x": X})["mask"], fitted.predict(X))


def test_an_auxiliary_output_is_left_alone():
    body = "side = Conv(x, a) h = Conv(x, b) r = Relu(h) main = Conv(r, c)"
    text = f"g (float[N, 3, 8, 8] x) => (float[N, 3, 8, 8] side, float[N, 3, 8, 8] main) {{{body}}}"
    source = parse(text, **{name: normal(3, 3, 1, 1, seed=i) for i, name in enumerate("abc")})
    assert {*segmenter(source).fit(pictures(4, 8, 8), labels(4, 8, 8)).weights_} == {"b", "c"}


def test_scores_that_are_not_for_the_whole_picture_are_refused():
    unpadded = model(x="N, 3, 16, 16", w=normal(3, 3, 5, 5))
    with pytest.raises(UnsupportedModelError, match=r"\(12, 12\) scores for \(16, 16\) pixels"):
        segmenter(unpadded).fit(pictures(2, 16, 16), labels(2, 16, 16))
    pooled = model("p = GlobalAveragePool(z) y = Flatten(p)", y="float[N, 3]")
    with pytest.raises(UnsupportedModelError, match="no scores for each pixel"):
        segmenter(pooled).fit(pictures(2, 8, 8), labels(2, 8, 8))


# Geometry


def sharp():
    """A model that is sure of the class of each of `COLOURS`, and wrong about any other pixel."""
    return model(x="N, 3, 48, 48", w=40 * np.eye(3, dtype="f")[..., None, None], b=np.zeros(3, "f"))


@pytest.mark.parametrize("resize", ["stretch", "pad"])
def test_masks_move_with_their_pictures_and_padding_is_ignored(resize):
    y = [blocks(2, 3, side=32), blocks(3, 2, side=32), blocks(2, 2, side=24)] * 4
    kinds = ["flip", "vertical_flip", "crop", "scale", "shift", "colour"]
    fit = segmenter(sharp(), resize, kinds, learning_rate=1e-9, dice=0).fit
    assert max(fit([COLOURS[mask] for mask in y], y).loss_curve_) < 0.02  # a pixel off costs 1
    wrong = [np.roll(mask, 2, 1) for mask in y]
    assert min(fit([COLOURS[mask] for mask in y], wrong).loss_curve_) > 0.2


def test_the_default_augmentation_never_flips():
    fitted = OnnxSegmenter(model(), max_iter=0).fit(pictures(2, 8, 8), labels(2, 8, 8))
    assert "scale" in (kinds := fitted._trainer.run.bundle.augment)
    assert not any("flip" in kind for kind in kinds)


@pytest.mark.parametrize(("resize", "opset"), [("stretch", 9), ("pad", 12), ("pad", 21)])
def test_predict_score_and_the_full_export_are_at_each_pictures_size(resize, opset):
    X = [pictures(*size) for size in [(8, 8), (21, 13), (5, 30)] * 3]
    y = [np.uint8([7, 3, 0, 255])[labels(*x.shape[:2], classes=4)] for x in X]
    source, weights = model(stride=2, opset=opset), np.arange(1, 10)
    fitted = segmenter(source, resize, ignore_index=255).fit(X, y)
    found = fitted.predict(X)
    assert [(m.shape, m.dtype) for m in found] == [(m.shape, m.dtype) for m in y]
    truth, guess = (np.concatenate([m.ravel() for m in masks]) for masks in (y, found))
    kept, spread = truth != 255, np.repeat(weights, [m.size for m in y])
    iou = jaccard_score(truth[kept], guess[kept], average="macro", sample_weight=spread[kept])
    assert fitted.score(X, y, weights) == pytest.approx(iou)
    onnx.checker.check_model(full := fitted.to_onnx(), full_check=True)
    for x, mask in zip(X[:3], found):
        assert np.array_equal(run(full, {"x": x[None]})["mask"][0], mask)
    again = OnnxSegmenter(full, max_iter=0, ignore_index=255).fit(X, y)
    assert all(map(np.array_equal, again.predict(X), found))
    assert [output.name for output in again.to_onnx().graph.output] == ["mask", "y"]


def test_letterboxing_is_undone():
    y = [blocks(2, 4, side=30), blocks(5, 2, side=20)]
    X = [COLOURS[mask] for mask in y]
    assert segmenter(sharp(), "pad", max_iter=0).fit(X, y).score(X, y) > 0.95


def test_a_free_size_follows_the_pictures_and_the_stride():
    y = blocks(12, 3, 5, side=5)
    fitted = OnnxSegmenter(model(x="N, 3, H, W", stride=2), random_state=0, max_iter=1)
    assert fitted.fit(COLOURS[y], y).predict(COLOURS[y]).shape == y.shape
    assert fitted._trainer.run.bundle.config.resizing.size == (16, 24)


# Classes


@pytest.mark.parametrize(
    ("values", "width", "params", "classes"),
    [
        ([0, 255], 1, {}, [0, 255]),
        ([0, 255], 3, {}, [0, 255]),
        ([False, True], 1, {}, [False, True]),
        ([0, 1, 255], 2, {}, [0, 1]),
        ([-100, 0, 1], 2, {}, [0, 1]),
        ([0, 3, 255], 5, {}, [0, 1, 2, 3, 4]),
        ([0, 1, 2], 5, {}, [0, 1, 2]),
        ([1, 2, 3], 3, {}, [1, 2, 3]),
        ([0, 1, 2], 2, {"ignore_index": 0}, [1, 2]),
        ([0, 128, 255], 2, {"ignore_index": None}, [0, 128, 255]),
        ([0, 300, 70000], 1, {}, [0, 300, 70000]),
    ],
)
def test_which_values_are_classes(values, width, params, classes):
    X, y = pictures(2, 8, 8), np.array(values)[labels(2, 8, 8, classes=len(values))]
    fitted = segmenter(model(width=width), max_iter=0, **params).fit(X, y)
    assert fitted.classes_.tolist() == classes
    assert (found := fitted.predict(X)).dtype == y.dtype and np.isin(found, classes).all()


def test_classes_are_never_dropped_without_a_word(caplog):
    X, y = pictures(2, 8, 8), labels(2, 8, 8, classes=4)
    fitted = segmenter(model(width=5), max_iter=0).fit(X, y)
    assert "classes=range(5)" in caplog.text
    for own in (fitted, fitted.to_onnx()):
        assert OnnxSegmenter(own, max_iter=0).fit(X, y % 2).classes_.tolist() == [0, 1, 2, 3]


def test_values_that_are_not_clear_are_refused():
    X, y = pictures(2, 8, 8), labels(2, 8, 8, classes=2)
    for masks in (np.array([0, 128, 255])[labels(2, 8, 8)], [y[0], 255 * y[1]]):
        with pytest.raises(ValueError, match="ignore_index=255 to leave those out"):
            segmenter(model()).fit(X, masks)
    with pytest.raises(ValueError, match="needs two classes"):
        segmenter(model()).fit(X, 0 * y)
    fitted = segmenter(model(width=1), max_iter=0).fit(X, y)
    with pytest.raises(ValueError, match="row 0 of y has the value 255"):
        fitted.score(X, 255 * y)


RESIZED = 'to = Constant<value_ints=[1, 3, 8, 8]>() y = Resize<mode="linear">(z, , , to)'


@pytest.mark.parametrize(
    "source",
    [
        model(RESIZED, x="1, 3, 8, 8", y="float[1, 3, 8, 8]", stride=2),
        model("y = Sigmoid(z)", 1, y="float[N, 1, 8, 8]"),
        model("y = Identity(z)", 1, y="float[N, 1, 8, 8]"),
        model(
            "u = ConvTranspose<strides=[2, 2]>(z, t) s = Constant<value_ints=[1, 3, 1, 1]>() "
            "c = Reshape(bias, s) y = Add(u, c)",
            y="float[N, 3, 8, 8]",
            stride=2,
            t=normal(3, 3, 2, 2, seed=1),
            bias=normal(3, seed=1),
        ),
        model(
            "t = Transpose<perm=[0, 2, 3, 1]>(z) m = MatMul(t, d) y = Add(m, b)",
            y="float[N, 8, 8, 3]",
            d=normal(3, 3),
        ),
    ],
)
def test_added_classes_change_no_decision_until_they_are_trained(source, tmp_path):
    shape = [d.dim_value for d in source.graph.output[0].type.tensor_type.shape.dim][1:]
    X, count = pictures(4, 8, 8), 2 if 1 in shape else 3
    before = segmenter(source, max_iter=0).fit(X, labels(4, 8, 8, classes=count)).predict(X)
    widened = segmenter(source, max_iter=0).fit(X, y := labels(4, 8, 8, classes=5))
    assert np.array_equal(widened.predict(X), before)
    fitted = segmenter(source).fit(X, y)
    fitted.export(tmp_path / "m.onnx", interface="source")
    onnx.checker.check_model(served := onnx.load(tmp_path / "m.onnx"), full_check=True)
    assert served.graph.input == source.graph.input
    (z,) = run(served, {"x": as_floats(X[:1]).numpy()}).values()
    assert np.array_equal(z.argmax(z.shape.index(5)), fitted.predict(X[:1]))


class DeepLab(torch.nn.Module):
    def __init__(self, has_softmax):
        super().__init__()
        self.has_softmax = has_softmax
        self.trunk, self.middle = torch.nn.Conv2d(3, 4, 3, 2, 1), torch.nn.Conv2d(4, 4, 3, 1, 2, 2)
        self.last, self.side = torch.nn.Conv2d(4, 21, 1), torch.nn.Conv2d(4, 21, 1)

    def forward(self, x):
        low = self.trunk(x).relu()
        both = self.last(self.middle(low).relu()), self.side(low)
        main, side = (F.interpolate(z, x.shape[2:], mode="bilinear") for z in both)
        return main.softmax(1) if self.has_softmax else main, side


@pytest.mark.parametrize(("has_softmax", "axes"), [(False, {}), (True, {0: "n", 2: "h", 3: "w"})])
def test_a_deeplab_whose_sizes_are_computed_gets_fewer_classes(has_softmax, axes, tmp_path):
    options = {"input_names": ["x"], "dynamic_axes": {"x": axes}, "opset_version": 11}
    path, X = tmp_path / "m.onnx", pictures(2, 8, 8)
    torch.onnx.export(DeepLab(has_softmax), (as_floats(X),), path, dynamo=False, **options)
    fitted = segmenter(path).fit(X, labels(2, 8, 8))
    fitted.export(tmp_path / "tuned.onnx", interface="source")
    main, _ = run(onnx.load(tmp_path / "tuned.onnx"), {"x": as_floats(X).numpy()}).values()
    assert main.shape == (2, 3, 8, 8) and np.array_equal(main.argmax(1), fitted.predict(X))


def test_sizes_that_an_auxiliary_output_shares_are_not_changed_for_it():
    body = """n = Shape<end=1>(x) rest = Constant<value_ints=[3, 8, 8]>()
        to = Concat<axis=0>(n, rest)
        z = Conv<strides=[2, 2]>(x, w) out = Resize(z, , , to) aux = Resize(x, , , to)"""
    text = f"g (float[N, 3, 8, 8] x) => (float[N, 3, 8, 8] out, float[N, 3, 8, 8] aux) {{{body}}}"
    X, source = pictures(2, 8, 8), parse(text, w=normal(3, 3, 2, 2))
    found = run(segmenter(source).fit(X, labels(2, 8, 8, classes=5)).to_onnx(), {"x": X})
    assert (found["out"].shape[1], found["aux"].shape[1]) == (5, 3)


def test_a_layer_that_cannot_be_resized_is_named():
    ending = "k = Constant<value_ints=[2, 0, 1]>() y = Gather<axis=1>(z, k)"
    with pytest.raises(UnsupportedModelError, match="scores come from Gather"):
        segmenter(model(ending)).fit(pictures(2, 8, 8), labels(2, 8, 8, classes=4))


def test_a_published_text_detector_learns_more_classes():
    y = blocks(2, 4, 4, side=8)
    fitted = OnnxSegmenter(MODELS["text detector"].path, **PLAIN, trainable="conv2d_transpose_1.*")
    assert fitted.fit(COLOURS[y], y).weights_["conv2d_transpose_1.w_0"].shape == (24, 3, 2, 2)
    assert np.array_equal(
        run(fitted.to_onnx(), {"x": COLOURS[y]})["mask"], fitted.predict(COLOURS[y])
    )


# SegFormer


@pytest.fixture(scope="module")
def segformer(tmp_path_factory):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    torch.manual_seed(0)
    sizes = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [4, 8], "strides": [4, 2]}
    sizes |= {"patch_sizes": [7, 3], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}
    names = dict(enumerate(["wall", "sky", "road"]))
    config = SegformerConfig(
        **sizes, num_encoder_blocks=2, decoder_hidden_size=8, initializer_range=0.3, id2label=names
    )
    net, folder = SegformerForSemanticSegmentation(config).eval(), tmp_path_factory.mktemp("net")
    config.save_pretrained(folder)
    processor = {"image_processor_type": "SegformerImageProcessor", "size": 16}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    torch.onnx.export(
        net,
        (torch.zeros(2, 3, 16, 16),),
        folder / "model.onnx",
        input_names=["pixel_values"],
        output_names=["logits"],
        dynamic_axes={"pixel_values": {0: "batch", 2: "height", 3: "width"}},
        dynamo=False,
    )
    return net, folder


def configured(folder, target, file, **settings):
    path = shutil.copytree(folder, target) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return target


@pytest.mark.parametrize("is_reduced", [False, True])
def test_segformer_has_transformers_loss_and_masks(segformer, is_reduced, tmp_path):
    from transformers import AutoImageProcessor

    net, folder = segformer
    folder = configured(
        folder, tmp_path / "m", "preprocessor_config.json", do_reduce_labels=is_reduced
    )
    X, y = pictures(4, 32, 32), with_holes(labels(4, 16, 16, classes=3 + is_reduced))
    y = y.repeat(2, 1).repeat(2, 2)
    processor = AutoImageProcessor.from_pretrained(folder)
    with torch.no_grad():
        theirs = net(**processor(list(X), list(y.copy()), return_tensors="pt"))
    ours = OnnxSegmenter(Images(folder, augment=False), **PLAIN | {"learning_rate": 1e-9}, dice=0)
    if is_reduced:
        with pytest.raises(ValueError, match="do_reduce_labels"):
            ours.fit(X, y)
        ours.set_params(ignore_index=0)
    close(ours.fit(X, y).loss_curve_[0], theirs.loss, 1e-3)
    masks = processor.post_process_semantic_segmentation(theirs, [(32, 32)] * 4)
    assert np.mean(ours.predict(X) == torch.stack(masks).numpy() + is_reduced) > 0.99


def test_named_classes_keep_their_rows_and_are_exported(segformer, tmp_path):
    folder = configured(
        segformer[1], tmp_path / "m", "preprocessor_config.json", reduce_labels=True
    )
    X, y, names = pictures(4, 16, 16), labels(4, 16, 16, classes=4), ["road", "car", "wall", "bus"]
    OnnxSegmenter(folder, max_iter=0).fit(X, y, classes=names).export(out := tmp_path / "out")
    assert list(json.loads((out / "config.json").read_text())["id2label"].values()) == names
    assert not json.loads((out / "preprocessor_config.json").read_text())["reduce_labels"]
    feeds = {"pixel_values": normal(1, 3, 16, 16)}
    old, new = (run(onnx.load(path / "model.onnx"), feeds)["logits"] for path in (folder, out))
    close(new[:, [0, 2]], old[:, [2, 0]])


def test_a_configuration_that_crops_or_ignores_another_label(segformer, tmp_path):
    crops = {"image_processor_type": "MobileNetV2ImageProcessor", "size": 20, "crop_size": 16}
    folder = configured(segformer[1], tmp_path / "a", "preprocessor_config.json", **crops)
    folder = configured(folder, tmp_path / "b", "config.json", semantic_loss_ignore_index=3)
    X, y = pictures(2, 16, 24), labels(2, 16, 24, classes=4)
    fitted = OnnxSegmenter(folder, max_iter=0).fit(X, y)
    assert fitted.classes_.tolist() == [0, 1, 2]
    fitted.export(tmp_path / "out")
    assert not json.loads((tmp_path / "out/preprocessor_config.json").read_text())["do_center_crop"]
    with pytest.raises(ValueError, match="needs the whole picture"):
        OnnxSegmenter(Images(folder, resize="crop")).fit(X, y)


def test_lora_trains_a_resized_layer_whole_and_its_adapter_restores_that(segformer, tmp_path):
    X, y = pictures(4, 16, 16), labels(4, 16, 16, classes=2)
    fitted = OnnxSegmenter(LoRA(segformer[1], rank=2), **PLAIN).fit(X, y)
    whole = [name for name in fitted.weights_ if "lora" not in name]
    assert len(whole) == 2 < len(fitted.weights_)
    fitted.save_adapter(tmp_path / "adapter")
    again = OnnxSegmenter(LoRA(segformer[1], adapter=tmp_path / "adapter"), max_iter=0).fit(X, y)
    same_weights(again.weights_, fitted.weights_)


# Files, streams and stored runs


def saved(folder, arrays, stem):
    for i, array in enumerate(arrays):
        Image.fromarray(array).save(folder / f"{stem}{i}.png")
    return sorted(folder.glob(f"{stem}?.png"))


def test_a_checkpoint_resumes_and_knows_the_masks_by_their_contents(tmp_path):
    masks = [255 * blocks(2, 2 + i % 2, classes=2) for i in range(4)]
    X, y = saved(tmp_path, [pictures(*m.shape) for m in masks], "x"), saved(tmp_path, masks, "y")
    whole = segmenter(model(), augment=None).fit(X, y)
    segmenter(model(), augment=None, max_iter=1, checkpoint=tmp_path / "run").fit(X, y)
    resumed = segmenter(model(), augment=None, checkpoint=tmp_path / "run")
    same_weights(resumed.fit(X, y).weights_, whole.weights_)
    loaded = OnnxSegmenter().load_checkpoint(tmp_path / "run")
    for other in (loaded, pickle.loads(pickle.dumps(whole))):
        assert all(map(np.array_equal, other.predict(X), whole.predict(X)))
    Image.fromarray(255 - masks[0]).save(y[0])
    with pytest.raises(CheckpointError):
        resumed.set_params(max_iter=3).fit(X, y)
    arrays = segmenter(model(), augment=None, checkpoint=tmp_path / "arrays")
    same_weights(arrays.fit([np.asarray(Image.open(x)) for x in X], masks).weights_, whole.weights_)


def test_batches_show_their_classes_together_and_partial_fit_is_told_them():
    X, y = pictures(8, 8, 8), labels(8, 8, 8, classes=4)
    y[:4] %= 2
    whole, batches = segmenter(model()).fit(X, y), [(X[:4], y[:4]), (X[4:], y[4:])]
    same_weights(segmenter(model(), batch_size="auto").fit(batches).weights_, whole.weights_)
    assert whole.score(batches) == pytest.approx(whole.score(X, y))
    stepped = segmenter(model())
    for batch in batches * 2:
        stepped.partial_fit(*batch, classes=range(4))
    same_weights(stepped.weights_, whole.weights_)


def test_a_mask_goes_with_the_upright_picture(tmp_path):
    mask, exif = blocks(2, 3, side=16), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(COLOURS[mask])).save(path := tmp_path / "x.jpg", exif=exif)
    fitted = segmenter(sharp(), max_iter=0).fit([path], [mask])
    assert fitted.score([path], [mask]) > 0.95
    with pytest.raises(ValueError, match=r"y0\.png' has the height and width \(48, 32\).*EXIF"):
        fitted.fit([path], saved(tmp_path, [np.rot90(mask)], "y"))


def test_scaled_probabilities_are_trained_as_plain_ones():
    X, y = pictures(4, 8, 8), labels(4, 8, 8, classes=2)
    scaled = model("p = Sigmoid(z) c = Constant<value_float=255.0>() y = Mul(c, p)", 1)
    plain = model("y = Sigmoid(z)", 1)
    same_weights(segmenter(scaled).fit(X, y).weights_, segmenter(plain).fit(X, y).weights_)


@pytest.mark.parametrize(
    ("ending", "width"),
    [
        ("p = Sigmoid(z) c = Constant<value_float=1.0>() y = Sub(c, p)", 1),
        ("p = Sigmoid(z) c = Constant<value_float=-1.0>() y = Mul(p, c)", 3),
        ("p = Softmax<axis=1>(z) c = Constant<value_int=1>() y = Gather<axis=1>(p, c)", 2),
        ("p = Tanh(z) c = Constant<value_float=1.0>() y = Add(p, c)", 1),
    ],
)
def test_what_is_made_of_probabilities_is_not_taken_for_logits(ending, width):
    source = model(ending, width, y="float[N, H, W]" if "Gather" in ending else "float[N, C, H, W]")
    X, y = pictures(2, 8, 8), labels(2, 8, 8, classes=max(width, 2))
    with pytest.raises(UnsupportedModelError, match="Name the logits with output="):
        segmenter(source).fit(X, y)
    segmenter(source, output="z", max_iter=0).fit(X, y)


@pytest.mark.parametrize("classes", [{2: "c", 0: "a", 1: "b"}, {0: "a", 5: "b", 9: "c"}])
def test_the_source_export_keeps_the_values_of_named_classes(classes, tmp_path):
    X, y = pictures(2, 8, 8), np.array(sorted(classes))[labels(2, 8, 8)]
    fitted = segmenter(model(), max_iter=0).fit(X, y, classes=classes)
    fitted.export(path := tmp_path / "m.onnx", interface="source")
    for masks, stated in ((y, None), (y.clip(0, sorted(classes)[1]), None), (y, sorted(classes))):
        again = segmenter(path, max_iter=0).fit(X, masks, classes=stated)
        assert np.array_equal(again.predict(X), fitted.predict(X))
