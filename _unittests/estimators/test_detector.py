import contextlib
import io
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.model_selection import cross_val_score

from onnxcustom import Head, Images, LoRA, OnnxDetector, describe
from onnxcustom.exceptions import UnsupportedModelError

from support import normal, parse, untraced
from support.detectors import FAMILIES, NAMES, Detector, as_given, export, loss_of, squares
from support.fitting import PLAIN, close, same_weights, stored

X, Y = squares(8)
AS_PETS = {"red": "cat", "blue": "owl"}
PETS = [row | {"labels": [AS_PETS[x] for x in row["labels"]]} for row in Y]
PETS[0] = {  # two that overlap, one smaller than a cell, and a crowd
    "boxes": [[5, 6, 40, 38], [12, 9, 45, 44], [49, 49, 51, 51], [2, 42, 34, 62]],
    "labels": ["cat", "dog", "owl", "cat"],
    "crowd": [False, False, False, True],
}
PETS[1] = {"boxes": [], "labels": []}


def detector(model, **params):
    return OnnxDetector(model, **PLAIN | {"learning_rate": 0.01, "relative_steps": False} | params)


def served(model, x):
    session = onnxruntime.InferenceSession(
        str(model) if hasattr(model, "stem") else model.SerializeToString()
    )
    return session.run(None, {"images": np.asarray(x)})


def exported(fitted, folder, interface="source"):
    fitted.export(path := folder / f"{interface}.onnx", interface=interface)
    onnx.checker.check_model(path, full_check=True)
    return onnx.load(path)


def names_in(model):
    return {entry.key: entry.value for entry in model.metadata_props}["names"]


@pytest.fixture(scope="module")
def trained():
    with untraced():
        return OnnxDetector(export("v8"), random_state=0).fit(*squares(48, (96, 128)))


@pytest.mark.parametrize(
    ("family", "ending", "is_free"),
    [
        ("v5", "dense", False),
        ("v8", "dense", True),
        ("v8", "nms", False),
        ("v26", "top", False),
        ("x", "raw", True),
    ],
)
def test_takes_the_steps_of_pytorch(family, ending, is_free):
    made = Detector(family, ending)
    optimizer, losses = torch.optim.SGD(made.parameters(), 0.01), []
    for part in (slice(4), slice(4, 8)):
        optimizer.zero_grad()
        losses.append(loss_of(made, X[part], PETS[part], NAMES))
        losses[-1].backward()
        optimizer.step()
    model = export(family, ending, is_free=is_free)
    fitted = detector(Images(model, size=64, augment=False), max_iter=1)
    fitted.fit(X, PETS, classes=NAMES)
    assert min(losses).item() <= fitted.loss_curve_[0] <= max(losses).item()
    before = stored(model)
    steps = {name: w - before[name] for name, w in fitted.weights_.items()}
    for name, weight in made.state_dict().items():
        expected = weight.numpy() - before[name]
        np.testing.assert_allclose(steps[name], expected, atol=1e-3 * abs(expected).max() + 1e-7)


ENDINGS = [
    ("v5", "dense", 12), ("v5", "levels", 17), ("v8", "dense", 11), ("v26", "dense", 19),
    ("v26", "top", 13), ("x", "raw", 11), ("x", "dense", 17),
]  # fmt: skip


@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize(("family", "ending", "opset"), ENDINGS)
def test_other_classes_are_served_as_the_source_served_its_own(
    family, ending, opset, is_free, tmp_path
):
    model = export(family, ending, is_free=is_free, opset=opset)
    classes, columns = ([2, 0] if family == "x" else ["owl", "cat"]), [2, 0]
    fitted = detector(Images(model, size=64), max_iter=0).fit(X, classes=classes)
    old, new = Detector(family, ending), Detector(family, ending, n_classes=2)
    state, rows = old.state_dict(), columns
    if family == "v5":
        rows = [8 * anchor + i for anchor in (0, 1) for i in (0, 1, 2, 3, 4, 7, 5)]
    for name in (k for k in state if state[k].shape != new.state_dict()[k].shape):
        state[name] = state[name][rows]
    new.load_state_dict(state)
    x = as_given(family, squares(3, (96, 128))[0] if is_free else X[:1])
    outputs, written = new(x), exported(fitted, tmp_path)
    for ours, theirs in zip(
        served(written, x), outputs if ending == "levels" else [outputs], strict=True
    ):
        np.testing.assert_allclose(ours, theirs.detach(), 1e-3, 1e-3)
    assert written.graph.input == model.graph.input
    assert [x.name for x in written.graph.output] == [x.name for x in model.graph.output]
    assert names_in(written) == ("{0: '2', 1: '0'}" if family == "x" else "{0: 'owl', 1: 'cat'}")


@pytest.mark.parametrize("ending", ["dense", "nms"])
def test_with_its_own_classes_only_the_weights_change(ending, tmp_path):
    model = export("v8", ending, is_free=True)
    fitted = detector(model).fit(X, PETS)
    written = exported(fitted, tmp_path)
    assert sorted(map(str, written.graph.node)) == sorted(map(str, model.graph.node))
    assert written.metadata_props == model.metadata_props
    assert written.graph.output == model.graph.output
    same_weights(stored(written), stored(model) | fitted.weights_, 0)


@pytest.mark.parametrize("n_classes", [1, 4])
@pytest.mark.parametrize("family", ["v26", "x"])
def test_classes_are_told_from_boxes_of_the_same_width(family, n_classes):
    model = export(family, n_classes=n_classes, names=None)
    found = detector(model, max_iter=0, confidence=0).fit(X).predict(X[:1])[0]
    _, _, _, _, *logits = Detector(family, n_classes=n_classes).cells(as_given(family, X[:1]))
    close(
        found["scores"][0], np.prod([z.sigmoid().detach().numpy().max(-1) for z in logits], 0).max()
    )


@pytest.mark.parametrize(
    ("labels", "stated", "expected"),
    [
        (["owl"], None, NAMES),
        (["owl"], ["owl"], ["owl"]),
        (["yak", "owl", "ant", "cat"], None, ["cat", "owl", "ant", "yak"]),
        (["yak"], [*NAMES, "yak"], [*NAMES, "yak"]),
        ([1], None, [0, 1, 2]),
        ([4], None, [0, 1, 2, 3, 4]),
    ],
)
def test_a_class_of_the_same_name_keeps_its_weights(labels, stated, expected, tmp_path):
    y = [{"boxes": [[9, 9, 30, 30]] * len(labels), "labels": labels, "classes": stated}]
    fitted = detector(model := export("v8"), max_iter=0).fit(X[:1], y)
    assert fitted.classes_.tolist() == expected
    old, new = (served(m, as_given("v8", X[:1]))[0][0] for m in (model, exported(fitted, tmp_path)))
    for column, label in enumerate(expected):
        if label in NAMES or label in range(3):
            close(new[4 + column], old[4 + (NAMES.index(label) if label in NAMES else label)])
        else:
            assert (new[4 + column] <= old[4:].max(0)).all()


def test_learns_with_no_settings(trained):
    pictures, y = squares(24, (96, 128), seed=1)
    assert trained.classes_.tolist() == ["blue", "red"]
    assert trained.score(pictures, y) > 0.6


def test_the_score_is_that_of_pycocotools_whatever_the_confidence(trained):
    pictures, y = squares(12, (90, 140), seed=2)
    y[0]["crowd"] = [True] * len(y[0]["boxes"])
    score = pickle.loads(pickle.dumps(trained)).set_params(confidence=0.9).score(pictures, y)
    found = pickle.loads(pickle.dumps(trained)).set_params(confidence=0.001).predict(pictures)

    def listed(rows, key, fill):
        return [
            {"image_id": i, "category_id": ["red", "blue"].index(label), key: float(more)}
            | {"bbox": [a, b, c - a, d - b], "area": (c - a) * (d - b)}
            for i, row in enumerate(rows)
            for (a, b, c, d), label, more in zip(
                row["boxes"], row["labels"], row.get(fill, [0] * 2)
            )
        ]

    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": i} for i in range(12)],
            "categories": [{"id": 0}, {"id": 1}],
            "annotations": [x | {"id": i} for i, x in enumerate(listed(y, "iscrowd", "crowd"), 1)],
        }
        truth.createIndex()
        judge = COCOeval(truth, truth.loadRes(listed(found, "score", "scores")), "bbox")
        judge.evaluate(), judge.accumulate(), judge.summarize()
    assert 0.3 < score == pytest.approx(judge.stats[0], abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_full_export_gives_what_predict_does(family, tmp_path):
    model = export(family, "top" if family == "v26" else "dense", is_free=True, opset=11)
    fitted = detector(Images(model, size=64), max_iter=0, confidence=0.1, iou=0.3).fit(X, Y)
    full = exported(fitted, tmp_path, "full")
    again = detector(tmp_path / "full.onnx", max_iter=0, confidence=0.1, iou=0.3).fit(X, Y)
    for shape in ((96, 128), (64, 64), (77, 40)):
        pictures = squares(2, shape)[0]
        boxes, labels, scores = served(full, np.stack(pictures))
        for i, (own, reopened) in enumerate(zip(fitted.predict(pictures), again.predict(pictures))):
            count = len(own["scores"])
            assert 0 < count == (scores[i] > 0).sum()
            assert labels[i, :count].tolist() == own["labels"].tolist()
            np.testing.assert_allclose(boxes[i, :count], own["boxes"], atol=1e-2)
            np.testing.assert_allclose(reopened["boxes"], own["boxes"], atol=1e-2)
    assert not any(
        x.size for x in served(exported(fitted.set_params(confidence=1), tmp_path, "full"), X[:1])
    )


def test_boxes_are_in_the_pixels_of_the_upright_picture(trained, tmp_path):
    (picture,), _ = squares(1, (96, 128), seed=5)
    exif = Image.Exif()
    exif[0x0112] = 6
    large = picture.repeat(3, 0).repeat(3, 1)
    Image.fromarray(np.rot90(large)).save(path := tmp_path / "turned.png", exif=exif)
    small, turned = trained.predict([picture, path])
    assert len(small["boxes"]) > 0
    np.testing.assert_allclose(turned["boxes"][:1], 3 * small["boxes"][:1], atol=4)


def test_boxes_move_with_their_pictures(trained):
    """A trained detector is about as good on pictures that are flipped, cut and shifted."""
    pictures, y = squares(32, (96, 128), seed=3)
    kinds = ["flip", "vertical_flip", "crop", "scale", "shift"]

    def box_loss(augment, y):
        model = Images(trained, augment=augment)
        return detector(model, learning_rate=0.0, max_iter=1).fit(pictures, y).loss_curve_[0]

    moved = [row | {"boxes": np.reshape(row["boxes"], (-1, 4)) + 10} for row in y]
    assert box_loss(kinds, y) < 1.6 * box_loss(False, y) < box_loss(False, moved)


def test_a_checkpoint_a_pickle_and_accumulation_give_the_same_weights(tmp_path):
    whole = detector(model := export("v8"), max_iter=3).fit(X, Y).weights_
    detector(model, max_iter=1, checkpoint=tmp_path).fit(X, Y)
    resumed = detector(model, max_iter=3, checkpoint=tmp_path).fit(X, Y)
    same_weights(resumed.weights_, whole, 0)
    assert served(exported(resumed, tmp_path.parent), as_given("v8", X[:1]))[0].shape == (1, 6, 80)
    pickled = pickle.loads(pickle.dumps(detector(model, warm_start=True).fit(X, Y)))
    same_weights(pickled.set_params(max_iter=1).fit(X, Y).weights_, whole, 0)
    still = Images(model, augment=False)
    added = detector(still, batch_size=2, accumulate=2).fit(X, Y)
    same_weights(added.weights_, detector(still).fit(X, Y).weights_, 1e-3)


def test_lora_trains_the_class_layers_in_full_and_its_adapter_holds_them(tmp_path):
    fitted = detector(LoRA(model := export("v8"), rank=2), confidence=0.1).fit(X, Y)
    whole = {name for name in fitted.weights_ if "lora_" not in name}
    assert whole == {f"heads.{i}.1.{part}" for i in (0, 1) for part in ("weight", "bias")}
    assert len(fitted.weights_) == 4 + 2 * 6
    with pytest.warns(UserWarning, match="PEFT may not"):
        fitted.save_adapter(tmp_path / "adapter")
    exported(fitted, tmp_path)
    for other in (LoRA(model, adapter=tmp_path / "adapter"), tmp_path / "source.onnx", fitted):
        again = detector(other, max_iter=0, confidence=0.1).fit(X, Y)
        close(again.predict(X[:1])[0]["boxes"], fitted.predict(X[:1])[0]["boxes"], 1e-3)
    assert served(exported(again.fit(X, PETS), tmp_path), as_given("v8", X[:1]))[0].shape[1] == 7


def test_a_cached_trunk_gives_the_weights_of_one_that_is_run():
    model, only = Images(export("v8"), augment=False), {"trainable": "heads.*"}
    batches = [(X[:4], Y[:4]), (X[4:], Y[4:])]
    cached = detector(model, **only).fit(X, Y)
    run = detector(model, **only, batch_size="auto").fit(batches)
    same_weights(cached.weights_, run.weights_)


def test_it_works_in_the_rest_of_the_library():
    fitted = detector(export("v8"), early_stopping=True, scoring=OnnxDetector.score)
    assert "val_score" in fitted.fit(X, PETS, X_val=X, y_val=PETS).history_[-1]
    assert cross_val_score(detector(export("v8"), max_iter=1), X, Y, cv=2).shape == (2,)
    step = detector(export("v8")).training_step(X, Y)
    assert {node.domain for node in step.model.graph.node} == {""}
    assert "heads.0.1.weight" in str(describe(fitted))


def test_half_floats_stay_half_floats(tmp_path):
    made, file = Detector("v26").half(), io.BytesIO()
    with pytest.warns(Warning):
        torch.onnx.export(
            made, torch.zeros(1, 3, 64, 64).half(), file, input_names=["images"], dynamo=False
        )
    written = exported(detector(file.getvalue()).fit(X, Y), tmp_path)
    assert stored(written)["heads.0.1.weight"].dtype == np.float16
    assert served(written, as_given("v26", X[:1]).half())[0].shape == (1, 6, 80)


DETR = """g (float[N,3,8,8] x) => (float[N,64,4] boxes) {
    maps = Conv(x, k) flat = Reshape(maps, shape) tokens = Transpose<perm=[0,2,1]>(flat)
    z = MatMul(tokens, w) boxes = Sigmoid(z) }"""


def test_a_head_that_is_not_understood_is_refused_with_what_was_found():
    model = parse(DETR, k=normal(5, 3, 1, 1), w=normal(5, 4), shape=[0, 5, -1])
    with pytest.raises(UnsupportedModelError, match=r"come from .*MatMul.*DETR"):
        detector(model).fit(X, Y)
    model = export("v8")
    next(node for node in model.graph.node if node.op_type == "Softmax").op_type = "LogSoftmax"
    with pytest.raises(UnsupportedModelError, match="is not one"):
        detector(model).fit(X, Y)
    model = export("v26")
    next(node for node in model.graph.node[::-1] if node.op_type == "Sigmoid").op_type = "Tanh"
    with pytest.raises(UnsupportedModelError, match=r"\[4, 3\].* strides \[8"):
        detector(model).fit(X, Y)
    with pytest.raises(UnsupportedModelError, match="Export it without NMS"):
        detector(export("v8", "nms")).fit(X, Y)


@pytest.mark.parametrize(
    ("params", "y", "message"),
    [
        ({}, None, "fit needs y"),
        ({}, Y[:3], "8 pictures, but y has 3"),
        ({}, [{"boxes": [[0.1, 0.1, 0.5, 0.5]], "labels": [0]}] * 8, "other units"),
        ({}, [{"boxes": [[1, 1, 9, 9]], "labels": [-1]}] * 8, "cannot be the numbers"),
        ({"confidence": 25}, Y, "confidence"),
        ({"loss": "log_loss"}, Y, "losses of its own"),
        ({"model": None}, Y, "needs a model"),
        ({"model": Head(export("v8"))}, Y, "without Head"),
    ],
)
def test_errors_name_the_cause(params, y, message):
    with pytest.raises(ValueError, match=message):
        detector(export("v8")).set_params(**params).fit(X, y)


def test_a_later_call_cannot_bring_a_class_in_silence():
    fitted = detector(export("v8")).partial_fit(X, Y)
    with pytest.raises(ValueError, match=r"row 0 of y has the labels \['cat'"):
        fitted.partial_fit(X, PETS)
    with pytest.raises(ValueError, match="not the same as before"):
        fitted.partial_fit(X, Y, classes=["red", "blue", "green"])


@pytest.mark.parametrize("classes", [[1, 2], [2, 1, 0], [7, 18]])
def test_numbered_classes_keep_their_weights_in_a_second_fit(classes, tmp_path):
    y, x = [{"boxes": [[9, 9, 30, 30]], "labels": classes[:1]}], as_given("v8", X[:1])
    fitted = detector(export("v8"), max_iter=0).fit(X[:1], y, classes=classes)
    first = exported(fitted, tmp_path)
    for start, stated in ((fitted, None), (first, None), (first, classes)):
        again = detector(start, max_iter=0).fit(X[:1], y, classes=stated)
        assert again.classes_.tolist() == classes
        second = exported(again, tmp_path)
        assert names_in(second) == names_in(first)
        close(served(second, x)[0], served(first, x)[0])


@pytest.mark.parametrize(
    ("names", "classes", "columns"),
    [
        (NAMES, ["Owl", " cat "], [2, 0]),
        (["cat", "Cat", "owl"], ["Cat", "CAT", "cat"], [1, None, 0]),
    ],
)
def test_case_and_spaces_count_only_where_they_tell_names_apart(names, classes, columns, tmp_path):
    fitted = detector(model := export("v8", names=names), max_iter=0).fit(X, classes=classes)
    both = model, exported(fitted, tmp_path)
    old, new = (served(m, as_given("v8", X[:1]))[0][0, 4:] for m in both)
    assert [next((i for i in range(3) if np.allclose(old[i], x)), None) for x in new] == columns


def test_a_file_without_names_says_that_its_classes_start_anew(caplog):
    detector(export("v8", names=None), max_iter=0).fit(X, PETS, classes=NAMES)
    assert "classes=" not in caplog.text
    detector(export("v8", names=None), max_iter=0).fit(X, PETS)
    assert "list all 3 in its order with classes=" in caplog.text


@pytest.mark.parametrize("is_free", [False, True])
def test_a_rebuilt_table_is_padded_where_there_are_few_cells(is_free, tmp_path):
    model = export("v26", "padded", is_free=is_free, opset=11 if is_free else 17)
    fitted = detector(Images(model, size=64), max_iter=0).fit(X, classes=[*NAMES, "yak"])
    old, new = (served(m, as_given("v26", X[:1]))[0] for m in (model, exported(fitted, tmp_path)))
    assert old.shape == new.shape == (1, 100, 6)
    np.testing.assert_allclose(new, old, atol=1e-3)
