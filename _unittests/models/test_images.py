import io
import json
import pickle
import re
import runpy
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.model_selection import cross_val_score

from onnxcustom import Head, Images, LoRA, OnnxClassifier, OnnxEmbedder, OnnxRegressor, describe
from onnxcustom.exceptions import CheckpointError, UnsupportedModelError
from onnxcustom.frontend.pictures import RESIZED
from onnxcustom.frontend.tracing import trace

from support import normal, parse, run, untraced
from support.fitting import classifier, close, labels, regressor, same_weights, stored, torch_fit

EXAMPLE = Path(__file__).parents[2] / "_doc/examples/image_folder.py"
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
SCALING = {"mean": MEAN, "std": STD}
WEIGHTS = {"k": normal(4, 3, 3, 3) / 4, "w": normal(4, 5), "old": normal(5, 7)}
Y = labels(12)


def pixels(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


X = pixels(12, 8, 8, 3)


def network(shape="N,3,8,8", opset=17, front="x = Identity(image)", **more):
    text = f"""g (float[{shape}] image) => (float[N,7] logits) {{
        {front} c = Conv(x, k) t = Tanh(c) p = GlobalAveragePool(t) f = Flatten(p)
        m = MatMul(f, w) h = Tanh(m) logits = MatMul(h, old) }}"""
    return parse(text, opset, **WEIGHTS | more)


def window(shape="N,3,H,W", opset=17, kind="float"):
    """A model that shows what it is given."""
    text = f"""g ({kind}[{shape}] image) => (float[N,A,B,D] shown) {{
        x = Cast <to = 1> (image) shown = Mul(x, gain) }}"""
    return parse(text, opset, gain=np.ones((1, 1, 1, 1), np.float32))


def looker(recipe, example, shape):
    """An estimator that predicts what the `window` in this recipe is given."""
    settings = {"learning_rate": 0.0, "max_iter": 1, "trainable": "gain"}
    return regressor(recipe, **settings).fit([example], np.zeros((1, *shape)))


def levels(given):
    """Back from the scale of 0 to 1, and with the channels last."""
    return np.moveaxis(np.round(given * 255), 1, -1)


def nearly_equal(actual, expected):
    """Pillow rounds its weights otherwise, and may take the two sides in the other order."""
    assert actual.shape == np.shape(expected)
    difference = abs(actual.astype(float) - expected)
    assert difference.max() <= 1 and difference.mean() < 0.25


def saved(folder, pictures):
    paths = [folder / f"{i}.png" for i in range(len(pictures))]
    for path, picture in zip(paths, pictures):
        Image.fromarray(picture).save(path)
    return paths


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("files"), [pixels(5 + i, 20 - i, 3) for i in range(12)])


@pytest.fixture(scope="module")
def as_given():
    return looker(Images(window(), size=(6, 8), mean=0), X[0], (3, 6, 8))


@pytest.fixture
def opened(monkeypatch):
    """The files that Pillow has been asked for."""
    paths, real = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file: paths.append(Path(file.name)) or real(file))
    return paths


def test_trains_as_pytorch_does_on_normalised_pictures():
    model = Head(Images(network(), **SCALING), replace=True)
    start = classifier(model, learning_rate=0.0, max_iter=1).fit(X, Y).weights_
    weights = {name: torch.tensor(w, requires_grad=True) for name, w in start.items()}
    k, w, weight, bias = weights.values()
    torch_fit(
        lambda x: (torch.conv2d(x, k).tanh().mean((2, 3)) @ w).tanh() @ weight + bias,
        torch.optim.SGD(weights.values(), 0.1),
        np.float32((X / 255 - MEAN) / STD).transpose(0, 3, 1, 2),
        Y,
    )
    same_weights(classifier(model).fit(X, Y).weights_, weights)


@pytest.mark.parametrize("opset", [9, 13, 21])
def test_the_export_resizes_raw_pixels_as_pillow_does(opset):
    fitted = looker(Images(window(opset=opset), size=(6, 8), mean=0), X[0], (3, 6, 8))
    onnx.checker.check_model(export := fitted.to_onnx(), full_check=True)
    assert export.opset_import == window(opset=opset).opset_import
    for shape in (6, 8), (6, 9), (1, 1), (3, 5), (61, 17), (40, 100):
        raw = pixels(2, *shape, 3)
        expected = [Image.fromarray(x).resize((8, 6), Image.Resampling.BILINEAR) for x in raw]
        shown = run(export, {"image": raw})["shown"]
        nearly_equal(levels(shown), np.array(expected))
        close(fitted.predict(raw), shown)


def with_config(folder, config, model=None, name="preprocessor_config.json"):
    onnx.save(model or window(), folder / "model.onnx")
    (folder / name).write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("opset", [9, 21])
def test_a_padded_model_gives_the_same_for_files_and_for_raw_pixels(opset, tmp_path):
    recipe = Images(window(opset=opset), size=(6, 8), mean=0, resize="pad")
    fitted = looker(recipe, X[0], (3, 6, 8))
    onnx.checker.check_model(export := fitted.to_onnx(), full_check=True)
    pictures = [pixels(*shape, 3) for shape in ((3, 16), (40, 9), (1, 99), (6, 8))]
    served = np.concatenate([run(export, {"image": x[None]})["shown"] for x in pictures])
    nearly_equal(levels(fitted.predict(saved(tmp_path, pictures))), levels(served))
    assert (levels(served)[0, [0, 1, 4, 5]] == 114).all()


def test_a_shortest_edge_without_a_crop_trains_on_pictures_of_one_size(tmp_path, files):
    config = {"image_processor_type": "DetrImageProcessor", "size": 6, "max_size": 12}
    folder, raw = with_config(tmp_path, config, network("N,3,H,W")), pixels(12, 12, 18, 3)
    fitted = classifier(Head(Images(folder))).fit(saved(tmp_path, raw), Y)
    same_weights(classifier(Head(Images(folder))).fit(raw, Y).weights_, fitted.weights_)
    close(run(fitted.to_onnx(), {"image": raw})["probabilities"], fitted.predict_proba(raw))
    with pytest.raises(ValueError, match=r'row 1 of X has the size .* resize="pad"'):
        fitted.predict(files)
    with pytest.raises(ValueError, match="augment needs pictures of one size"):
        describe(Images(folder, augment=True))
    classifier(Head(Images(folder, resize="pad", augment=True))).fit(files, Y)


def test_reads_the_configuration_of_timm_and_scales_its_crop_to_the_size(tmp_path):
    config = {"input_size": [3, 16, 16], "crop_pct": 0.8, "interpolation": "bicubic", **SCALING}
    folder = with_config(tmp_path, {"pretrained_cfg": config}, name="config.json")
    picture = pixels(40, 60, 3)
    resized = np.array(Image.fromarray(picture).resize((15, 10), Image.Resampling.BICUBIC))
    given = looker(Images(folder, size=8), picture, (3, 8, 8)).predict([picture])
    nearly_equal(np.round((given[0].transpose(1, 2, 0) * STD + MEAN) * 255), resized[1:9, 4:12])


def test_an_exported_folder_reads_files_again_and_asks_for_no_other_preprocessing(tmp_path, files):
    config = {"size": 8, "crop_pct": 0.8, "image_mean": MEAN, "image_std": STD}
    model = Head(Images(with_config(tmp_path, config, network()), augment=True), replace=True)
    fitted = classifier(model).fit(files, Y)
    fitted.export(tmp_path / "out", interface="full")
    again = classifier(tmp_path / "out", learning_rate=0.0).fit(files, Y)
    close(again.predict_proba(files), fitted.predict_proba(files))
    assert again.weights_.keys() == fitted.weights_.keys()
    close(*again.loss_curve_)  # the export is not augmented, unless that is asked for again
    augmented = classifier(Images(tmp_path / "out", augment="crop"), learning_rate=0.0)
    assert len({*augmented.fit(files, Y).loss_curve_}) == 2
    written = json.loads((tmp_path / "out/preprocessor_config.json").read_text())
    assert not (written["do_resize"] or written["do_rescale"] or written["do_normalize"])


@pytest.mark.parametrize("kind", ["CLIP", "Detr"])
def test_an_export_for_the_source_is_opened_with_the_overrides(kind, tmp_path, files):
    config = {"image_processor_type": f"{kind}ImageProcessor"}
    recipe = Images(with_config(tmp_path, config, network("N,3,H,W")), size=8, mean=0.2, std=0.7)
    fitted = classifier(recipe).fit(files, Y)
    fitted.export(tmp_path / "out", interface="source")
    again = classifier(Images(tmp_path / "out"), learning_rate=0.0).fit(files, Y)
    close(again.predict_proba(files), fitted.predict_proba(files))


@pytest.mark.parametrize(
    ("shape", "kind", "expected"),
    [
        ("N,8,8,3", "float", X / 255),
        ("N,H,W,channels", "double", X / 255),
        ("N,8,8,3", "uint8", X),
        ("1,3,8,8", "float16", X.transpose(0, 3, 1, 2) / 255),
        ("N,C,H,W", "float", X.transpose(0, 3, 1, 2) / 255),
        ("N,1,8,8", "float", [[np.divide(Image.fromarray(x).convert("L"), 255)] for x in X]),
    ],
)
def test_lays_pictures_out_as_the_model_takes_them(shape, kind, expected):
    fitted = looker(Images(window(shape, kind=kind), size=8), X[0], np.shape(expected)[1:])
    close(fitted.predict(X), expected)
    onnx.checker.check_model(fitted.to_onnx(), full_check=True)


def test_says_so_when_nothing_tells_the_scaling(caplog):
    describe(Images(network(), mean=0))
    assert not caplog.records
    describe(Images(network()))
    assert "pass mean and std" in caplog.text


@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGBA", "CMYK", "YCbCr", "LAB", "I", "F"])
def test_reads_any_mode(mode, as_given, tmp_path):
    image = Image.fromarray(pixels(6, 8, 3)).convert(mode)
    image.save(path := tmp_path / "picture.tiff")
    np.testing.assert_array_equal(levels(as_given.predict([path]))[0], image.convert("RGB"))


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_sixteen_bits_are_scaled_and_not_clipped(suffix, as_given, tmp_path):
    grey = pixels(6, 8)
    Image.fromarray(grey.astype(np.uint16) * 257).save(path := tmp_path / f"deep.{suffix}")
    np.testing.assert_array_equal(levels(as_given.predict([path]))[0], np.dstack([grey] * 3))


def test_what_is_transparent_is_white(as_given, tmp_path):
    ink = np.zeros((6, 8, 4), np.uint8)
    ink[..., 3] = pixels(6, 8)
    for given in (saved(tmp_path, [ink]), ink[None]):
        np.testing.assert_array_equal(levels(as_given.predict(given))[0], 255 - ink[..., [3] * 3])


@pytest.mark.parametrize(
    ("depth", "clear", "row"),
    [
        (16, [0x1234], "1234 5555"),
        (16, [0x1234, 0x2345, 0x3456], "1234 2345 3456 5555 5555 5555"),
        (8, [0x12], "12 55"),
        (4, [3], "35"),
        (2, [2], "99"),
    ],
)
def test_the_transparent_colour_of_a_png_is_white_at_any_depth(
    depth, clear, row, as_given, tmp_path
):
    """The pixels of each row are by turns transparent and of level 85."""
    chunks = {
        b"IHDR": struct.pack(">2I5B", 8, 6, depth, len(clear) - 1, 0, 0, 0),
        b"tRNS": np.array(clear, ">u2").tobytes(),
        b"IDAT": zlib.compress((b"\0" + bytes.fromhex(row) * (2 if depth == 2 else 4)) * 6),
        b"IEND": b"",
    }
    data = b"\x89PNG\r\n\x1a\n"
    for name, body in chunks.items():
        data += struct.pack(f">I4s{len(body)}sI", len(body), name, body, zlib.crc32(name + body))
    (path := tmp_path / "clear.png").write_bytes(data)
    shown = levels(as_given.predict([path, Image.open(io.BytesIO(data))]))
    assert (shown[:, :, ::2] == 255).all() and (shown[:, :, 1::2] == 85).all()


@pytest.mark.parametrize(("tag", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
@pytest.mark.parametrize("name", ["turned.png", "grey.tiff"])
def test_stands_a_picture_upright_by_its_exif_tag(name, tag, turns, as_given, tmp_path):
    upright, exif = pixels(6, 8, 3), Image.Exif()
    exif[0x0112] = tag
    image = Image.fromarray(np.rot90(upright, turns))
    if name == "grey.tiff":
        image, upright = image.getchannel(0), upright[..., [0, 0, 0]]
    image.save(path := tmp_path / name, exif=exif)
    np.testing.assert_array_equal(levels(as_given.predict([path]))[0], upright)


def test_every_form_of_X_gives_the_same(as_given, files):
    expected, names = as_given.predict(files), [str(path) for path in files]
    arrays = [np.array(Image.open(io.BytesIO(path.read_bytes()))) for path in files]
    for given in (
        *(names, tuple(names), np.array(names), np.array(files), {"image": names}),
        *(pd.Series(names, index=range(5, 17)), pd.DataFrame({"image": names})),
        *(arrays, pd.Series(arrays), list(map(Image.fromarray, arrays))),
    ):
        close(as_given.predict(given), expected)
    grey = pixels(2, 6, 8)
    for given in (grey, grey[..., None], list(grey), grey.tolist()):
        np.testing.assert_array_equal(levels(as_given.predict(given)), np.stack([grey] * 3, -1))


def test_arrays_need_no_pillow(monkeypatch, files):
    monkeypatch.setitem(sys.modules, "PIL", None)
    fitted = classifier(Head(Images(network(), **SCALING, augment=True))).fit(X, Y)
    assert fitted.predict(list(pixels(2, 20, 30, 3))).shape == (2,)
    with pytest.raises(ImportError, match=r"onnxcustom\[images\]"):
        fitted.predict(files)


def test_an_unreadable_file_is_named_and_the_estimator_stays_as_it_was(files, tmp_path):
    fitted = classifier(Head(Images(network(), **SCALING))).fit(files, Y)
    expected = fitted.predict_proba(files)
    (tmp_path / "notes.jpg").write_text("no picture")
    (tmp_path / "cut.png").write_bytes(files[0].read_bytes()[:100])
    Image.fromarray(normal(4, 4)).save(tmp_path / "floats.tiff")
    for name in ("notes.jpg", "cut.png", "floats.tiff", "absent.png"):
        with pytest.raises(ValueError, match=name):
            fitted.fit([*files[:-1], tmp_path / name], Y)
    close(fitted.predict_proba(files), expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (X / 255, "as uint8 from 0 to 255"),
        (X.astype(int) + 1, "too large"),
        (X.transpose(0, 3, 1, 2), r"np.moveaxis\(X, 1, -1\)"),
        (X[0], r"Pass \[picture\]"),
        (X.reshape(12, -1), r"a picture is \(height, width, channels\)"),
        ("folder", r"Pass \[path\]"),
        ([X[0], None], "row 1 of X must be a picture or a path"),
        ([], "no rows"),
    ],
)
def test_bad_pictures_are_refused(given, message, as_given):
    with pytest.raises(ValueError, match=message):
        as_given.predict(given)


def frames(kinds, picture, count=64, **settings):
    """What a step gives the model in place of `count` copies of a picture.

    Each copy's loss is the sum of its pixels, each times a weight of its own. So one step of plain
    descent leaves the pixels in the weights.
    """
    model = parse(
        """g (float[N,3,8,8] image, int64[N] row) => (float[N,1] y) {
            f = Flatten(image) own = Gather(w, row) m = Mul(f, own) y = ReduceSum(m, one) }""",
        w=np.zeros((count, 192), np.float32),
        one=[1],
    )
    step = {"loss": "absolute_error", "learning_rate": count, "batch_size": count, "max_iter": 1}
    learner = regressor(Images(model, mean=0, augment=kinds), **step | settings)
    learner.fit({"image": [picture] * count, "row": np.arange(count)}, np.full(count, 1e6))
    return levels(learner.weights_["w"].reshape(count, 3, 8, 8))


@pytest.mark.parametrize(("kind", "axis"), [("flip", 1), ("vertical_flip", 0)])
def test_a_flip_mirrors_about_half_of_the_pictures(kind, axis):
    seen = frames(kind, X[0])
    kept, mirrored = ((seen == x).all((1, 2, 3)) for x in (X[0], np.flip(X[0], axis)))
    assert (kept ^ mirrored).all() and 20 < mirrored.sum() < 44


def test_a_crop_enlarges_another_window_of_each_picture():
    rows, columns = np.mgrid[:8, :8] * 32
    seen = frames(True, np.dstack([rows, columns, 0 * rows + 9]).astype(np.uint8))
    assert (seen[..., 2] == 9).all()
    down, across = seen[:, :, 0, 0], seen[:, 0, :, 1]
    for ramps in (down, across):
        slopes = abs(ramps[:, 6] - ramps[:, 1]) / (5 * 32)
        assert 0.74 < slopes.min() < 0.8 < 0.95 < slopes.max() < 1.01
        assert np.ptp(ramps[:, 3:5].mean(1)) > 24  # the windows are not all in the middle
    assert (down[:, 0] < down[:, 7]).all() and 20 < (across[:, 0] > across[:, 7]).sum() < 44


def test_a_scale_and_a_shift_move_the_picture_on_grey():
    rows, columns = np.mgrid[:8, :8] * 8
    seen = frames(["scale", "shift"], np.dstack([rows, columns, 0 * rows + 9]).astype(np.uint8))
    assert set(seen[..., 2].flat) == {9, 114}
    down, across = np.ptp(seen[:, 2:6, 4, 0], axis=1), np.ptp(seen[:, 4, 2:6, 1], axis=1)
    np.testing.assert_allclose(down, across, atol=2)  # it keeps its proportions
    assert 24 / 1.3 - 1 < down.min() < 21 < 29 < down.max() < 24 / 0.7 + 1
    assert np.ptp(seen[:, 3:5, 3:5, 0].mean((1, 2))) > 8


def test_colour_changes_brightness_and_saturation_but_not_hue():
    seen = frames("colour", np.full((8, 8, 3), [120, 100, 80], np.uint8))[:, 0, 0].astype(int)
    red, green, blue = seen.T
    np.testing.assert_allclose(red - green, green - blue, atol=1)
    assert 70 <= green.min() < 80 < 120 < green.max() <= 130
    assert np.ptp((red - blue) / green) > 0.15


def test_the_model_knows_the_size_that_it_is_given():
    """Most passes for pictures need it."""
    bundle = looker(Images(window(), size=(8, 6), mean=0), X[0], (3, 8, 6))._trainer.run.bundle
    assert trace(bundle).tensors[RESIZED].shape[1:] == (3, 8, 6)


def test_augmentation_follows_the_seed_and_the_step_and_is_off_afterwards(tmp_path, files):
    def fitted(augment=True, **settings):
        model = Images(Head(network(), replace=True), **SCALING, augment=augment)
        return classifier(model, **settings).fit(files, Y)

    whole = fitted(max_iter=3)
    fitted(max_iter=1, checkpoint=tmp_path)
    same_weights(fitted(max_iter=3, checkpoint=tmp_path).weights_, whole.weights_, 0)
    pickled = pickle.loads(pickle.dumps(fitted(warm_start=True)))
    same_weights(pickled.set_params(max_iter=1).fit(files, Y).weights_, whole.weights_, 0)
    assert not np.array_equal(frames(True, X[0]), frames(True, X[0], random_state=1))
    still, plain = (fitted(augment, learning_rate=0.0) for augment in (True, None))
    assert len({*still.loss_curve_, *plain.loss_curve_}) == 3
    np.testing.assert_array_equal(still.predict_proba(files), plain.predict_proba(files))
    assert still.to_onnx() == plain.to_onnx()


def test_a_target_for_each_pixel_cannot_be_augmented():
    with pytest.raises(ValueError, match="augment moves the pixels, but not"):
        looker(Images(window(), size=8, mean=0, augment="flip"), X[0], (3, 8, 8))


def test_a_checkpoint_knows_the_files_by_what_they_hold(tmp_path):
    paths, model = saved(tmp_path, X), Head(Images(network(), **SCALING))
    fitted = classifier(model, checkpoint=tmp_path / "run").fit(paths, Y)
    loaded = OnnxClassifier().load_checkpoint(tmp_path / "run")
    close(loaded.predict_proba(paths), fitted.predict_proba(paths))
    saved(tmp_path, X[::-1])
    with pytest.raises(CheckpointError, match="differs in the files of X"):
        fitted.set_params(max_iter=3).fit(paths, Y)


def images(model):
    return Images(model, **SCALING)


def head(model):
    return Head(model, replace=True)


def lora(model):
    return LoRA(model, rank=2, targets="w")


@pytest.mark.parametrize(
    "order",
    [
        *((images, head, lora), (images, lora, head), (head, images, lora)),
        *((head, lora, images), (lora, images, head), (lora, head, images)),
    ],
    ids=lambda order: "-".join(recipe.__name__ for recipe in order),
)
def test_recipes_nest_in_any_order(order, files):
    fitted = classifier(order[0](order[1](order[2](network())))).fit(files, Y)
    assert set(fitted.weights_) == {"w.lora_left", "w.lora_right", "head.weight", "head.bias"}
    raw = pixels(2, 11, 30, 3)
    close(run(fitted.to_onnx(), {"image": raw})["probabilities"], fitted.predict_proba(raw))


def test_no_scaling_is_trained_not_even_the_models_own():
    own = {"a": normal(3, 1, 1) / 9, "b": 1 + normal(3, 1, 1, seed=1) / 9}
    model = network(front="s = Sub(image, a) x = Div(s, b)", **own)
    for given in (X, pixels(12, 9, 9, 3)):
        fitted = classifier(Images(head(model), **SCALING), trainable="*").fit(given, Y)
        assert set(fitted.weights_) == {"k", "w", "head.weight", "head.bias"}
    close(stored(fitted.to_onnx())["images.std"].ravel(), STD)


@pytest.mark.parametrize("shape", ["N,3,8,8", "1,3,8,8"])
@pytest.mark.parametrize(
    ("augment", "trainable", "passes"), [(None, "head.*", 1), (True, "head.*", 2), (None, None, 2)]
)
def test_files_are_decoded_once_under_a_cached_trunk_and_else_twice(
    augment, trainable, passes, shape, files, opened
):
    model = head(Images(network(shape), **SCALING, augment=augment))
    classifier(model, trainable=trainable, max_iter=4).fit(files, Y)
    assert opened.count(files[-1]) == passes


def test_cross_validation_and_early_stopping_take_paths(files):
    names = [str(path) for path in files]
    learner = classifier(head(Images(network(), **SCALING, augment=True)), max_iter=1)
    stack = np.array([Image.open(x).resize((8, 8), Image.Resampling.BILINEAR) for x in names])
    scores = (
        cross_val_score(learner, given, Y, cv=2, scoring="neg_log_loss") for given in (names, stack)
    )
    close(*scores)
    learner.set_params(early_stopping=True, validation_fraction=0.25, learning_rate=0.0, max_iter=2)
    assert len({epoch["val_loss"] for epoch in learner.fit(names, Y).history_}) == 1


def test_an_embedder_takes_pairs_of_paths_and_paths_with_labels(tmp_path):
    paths = saved(tmp_path, X)
    settings = {"learning_rate": 0.05, "max_iter": 2, "tol": None, "random_state": 0}
    for arrays, given, y in (
        (X.reshape(6, 2, 8, 8, 3), list(zip(paths[::2], paths[1::2])), None),
        (X, [str(path) for path in paths], Y),
    ):
        a, b = (OnnxEmbedder(images(network()), **settings).fit(x, y) for x in (arrays, given))
        same_weights(a.weights_, b.weights_)
        close(a.transform(X), b.transform(paths))
        assert a.score(arrays, y) == b.score(given, y)


PAIR = parse("g (float[N,3,8,8] a, float[N,3,8,8] b) => (float[] y) { y = Add(a, b) }")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (Images(window()), "Pass size="),
        (Images(network(), size=16), "only takes pictures of 8 by 8"),
        (Images(window(), size=0), "size must be"),
        (Images(window(), size=(8, 8, 3)), "size must be"),
        (Images(window(), size=7.5), "size must be"),
        (Images(network(), mean=[123.7, 116.3, 103.5], std=58), "Divide them by 255"),
        (Images(network(), mean="imagenet"), "mean must be a number"),
        (Images(network(), mean=[0.5, 0.5]), "one for each of the model's channels"),
        (Images(network(), std=0), "std must be positive"),
        (Images(network(), resize="fit"), "resize must be one of"),
        (Images(network(), augment="rotate"), r"any of \['flip'"),
        (Images(images(network()), size=8), "takes raw pictures already"),
        (Images(window("N,8,8,3", kind="uint8"), mean=0.5), "scales the pixels itself"),
        (Images(window("N,8,8,3", kind="int8")), "not floats or uint8"),
        (Images(window("N,13,8,8")), "1, 3 or 4 channels"),
        (Images(PAIR), "one input with four axes"),
        (Images(network(opset=8), mean=0), "opset 9 or later"),
    ],
)
def test_errors_name_the_cause(recipe, message):
    with pytest.raises((ValueError, UnsupportedModelError), match=message):
        OnnxRegressor(recipe).fit(X, Y)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"size": "large"}, "Pass resize"),
        ([1], "cannot be read"),
        ({"do_normalize": True}, "Pass mean and std"),
    ],
)
def test_a_configuration_that_is_not_understood_is_refused(config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        describe(Images(with_config(tmp_path, config, network())))


def test_the_example_learns_faces_as_pytorch_does(tmp_path, monkeypatch, capsys):
    import transformers

    torch.manual_seed(0)
    sizes = {"embedding_size": 16, "hidden_sizes": [256], "depths": [1], "layer_type": "basic"}
    config = transformers.ResNetConfig(**sizes)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    transformers.ConvNextImageProcessorPil().save_pretrained(tmp_path)
    options = [f"--model={tmp_path}", "--classes=2", "--size=24", "--epochs=1"]
    monkeypatch.setattr(sys, "argv", ["image_folder.py", *options])
    main = runpy.run_path(str(EXAMPLE))["main"]
    main.__globals__.update(HEAD_EPOCHS=400, HEAD_RATE=1e-2)  # random features are slow to learn
    with untraced():
        main()
    scores = re.findall(r"(\d\.\d+) (?:before|after)", capsys.readouterr().out)
    assert len(scores) == 4 and min(map(float, scores)) > 0.5
