import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image, ImageOps

from onnxcustom.data.boxes import read_boxes
from onnxcustom.datasets import load_coco, load_yolo

LINE, BOX = "1 0.5 0.5 0.25 0.5", [15, 5, 25, 15]
NAMES = "\nnames: [cat, dog]"
PLAIN = {"data.yaml": "train: images" + NAMES, "images/1.jpg": None}
SPLIT = {"images/val/1.jpg": None, "labels/val/1.txt": LINE}


def write(root, files):
    """None, or an EXIF orientation, stands for a picture that is stored 40 wide and 20 high."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_bytes(content.encode())
        else:
            exif = Image.Exif()
            exif[0x0112] = content or 1
            picture = Image.new("L", (40, 20))
            picture.paste(255, (2, 4, 12, 10))
            picture.save(path, exif=exif)
    return root


LAYOUTS = {
    "Roboflow": {
        "data.yaml": "val: ../valid/images\ntest:\nnc: 2\nroboflow: {version: 1}" + NAMES,
        "valid/images/1_jpg.rf.0a.jpg": None,
        "valid/labels/1_jpg.rf.0a.txt": LINE,
        "../valid/images/of_another_set.jpg": None,
    },
    "CVAT for Darknet": {
        "obj.data": "classes = 2\nvalid = data/valid.txt\nnames = data/obj.names\n",
        "obj.names": "\ufeffcat\r\ndog\r\n\r\n",
        "valid.txt": "\ufeffdata/obj_valid_data/1.PNG\r\n",
        "obj_valid_data/1.PNG": None,
        "obj_valid_data/1.txt": f"\ufeff{LINE}\r\n\r\n",
    },
    "CVAT": SPLIT
    | {
        "data.yaml": "path: .\nValidation: v.txt\nnames: {1: dog, 0: cat}",
        "v.txt": "data/images/val/1.jpg",
    },
    "a path": {f"set/{k}": v for k, v in SPLIT.items()}
    | {"a.yml": "path: set\nval: [images\\val]" + NAMES},
    "a path elsewhere": SPLIT | {"data.yaml": "path: ../gone\nval: images/val" + NAMES},
    "moved": SPLIT | {"data.yaml": "valid: C:\\sets\\pets\\images\\val" + NAMES},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_yolo_as_tools_write_it(layout, tmp_path):
    (picture,), (row,) = load_yolo(write(tmp_path / "pets", LAYOUTS[layout]), "val")
    assert picture.is_file() and row["classes"] == ("cat", "dog")
    assert (row["boxes"].tolist(), row["labels"].tolist()) == ([BOX], ["dog"])


@pytest.mark.parametrize(
    "names",
    [
        {"classes.txt": "cat\nhot dog\n"},
        {"notes.json": '{"categories": [{"id": 1, "name": "hot dog"}, {"id": 0, "name": "cat"}]}'},
    ],
)
def test_yolo_from_label_studio(names, tmp_path):
    pictures = dict.fromkeys(["images/1.jpg", "images/2.jpg", "images/3.jpg", "images/._1.jpg"])
    _, y = load_yolo(write(tmp_path, names | pictures | {"labels/1.txt": LINE, "labels/2.txt": ""}))
    assert [row.labels.tolist() for row in read_boxes(y)] == [["hot dog"], [], []]


def test_yolo_names_stay_as_they_are_written(tmp_path):
    files = {"data.yaml": "train: images\nnames: [no, 007, 1.10, null]", "labels/1.txt": LINE}
    assert load_yolo(write(tmp_path, PLAIN | files))[1][0]["classes"] == (
        "no",
        "007",
        "1.10",
        "null",
    )


@pytest.mark.parametrize(
    ("files", "boxes"),
    [
        ({"labels/1.txt": "1 0.375 0.25 0.625 0.5 0.5 0.75"}, [BOX]),
        ({"labels/1.txt": "1.0\t0.5 0.5 0.25 0.5 0.93\n0 0.5 0.5 0 0"}, [BOX]),
        ({"labels/1.txt": "0 1 0 0.5 0.5"}, [[30, 0, 40, 5]]),
        ({"labels/1.txt": LINE, "images/1.jpg": 6}, [[7.5, 10, 12.5, 30]]),
        (
            {"labels/1.txt": LINE + " 0 0" * 2, "data.yaml": "kpt_shape: [2, 2]\ntrain: ." + NAMES},
            [BOX],
        ),
    ],
    ids=["polygon", "confidence and no area", "pokes out", "EXIF", "keypoints"],
)
def test_yolo_lines(files, boxes, tmp_path):
    assert load_yolo(write(tmp_path, PLAIN | files))[1][0]["boxes"].tolist() == boxes


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 20 10 10 10", "far outside"),
        ("2 0.5 0.5 0.1 0.1", "the class 2"),
        ("0 0,5 0,5 0,1 0,1", "no box"),
        ("0 0.5 0.5 0.1", "no box"),
        ("0 0.5 nan 0.1 0.1", "no box"),
        ("0 0.5 0.5 -0.1 0.1", "no box"),
    ],
)
def test_yolo_error_gives_the_file_and_line(line, message, tmp_path):
    with pytest.raises(ValueError, match=f"1.txt, line 3: .*{message}"):
        load_yolo(write(tmp_path, PLAIN | {"labels/1.txt": f"{LINE}\r\n\r\n{line}"}))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("train: images" + NAMES, "none of the 1 pictures"),
        ("val: images" + NAMES, r"no split 'train', only \['val'\]"),
        ("train: ../train/images" + NAMES, "not found"),
        ("train: images\nnc: 3" + NAMES, "nc: 3"),
        ("train: images", "no names"),
        ("train: [images", "not valid YAML"),
    ],
)
def test_yolo_refuses_a_faulty_description(spec, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_yolo(write(tmp_path, PLAIN | {"data.yaml": spec}) / "data.yaml")


def coco(*annotations, images=({},), categories=({"id": 7, "name": "dog"},)):
    picture = {"id": 1, "file_name": "1.jpg", "width": 40, "height": 20}
    box = {"id": 99, "image_id": 1, "category_id": 7, "bbox": [15, 5, 10, 10]}
    parts = {"images": [picture | x for x in images], "annotations": [box | x for x in annotations]}
    return "\ufeff" + json.dumps(parts | {"categories": categories})


def test_coco_from_roboflow(tmp_path):
    categories = [
        {"id": 0, "name": "pets", "supercategory": "none"},
        {"id": 7, "name": "dog", "supercategory": "pets"},
        {"id": 2, "name": "rat", "supercategory": "pets"},
    ]
    text = coco(
        {"iscrowd": 1},
        {"bbox": [], "segmentation": [[15, 5, 20, 9, 16, 8], [25, 15, 20, 9, 21, 8, 22, 7]]},
        {"bbox": [30, -2, 20, 7], "category_id": 2},
        images=[{"id": 5, "file_name": "0.jpg"}, {}],
        categories=categories,
    )
    X, y = load_coco(write(tmp_path, {"a.json": text, "0.jpg": None, "1.jpg": None}) / "a.json")
    empty, row = read_boxes(y)
    assert [x.name for x in X] == ["0.jpg", "1.jpg"] and not len(empty.boxes)
    assert row.boxes.tolist() == [BOX, BOX, [30, 0, 40, 5]] and row.classes == ("rat", "dog")
    assert (row.labels.tolist(), row.crowd.tolist()) == (["dog", "dog", "rat"], [1, 0, 0])


@pytest.mark.parametrize(
    ("file", "written", "picture"),
    [
        ("annotations/instances_default.json", "a/1.jpg", "images/default/a/1.jpg"),
        ("annotations/instances_val2017.json", "1.jpg", "val2017/1.jpg"),
        ("result.json", "images\\1.jpg", "images/1.jpg"),
        ("result.json", "../../label-studio/media/upload/3/1.jpg", "images/1.jpg"),
        ("result.json", "/data/local-files/?d=pets/my%20dog.jpg", "images/my dog.jpg"),
    ],
)
def test_coco_finds_the_pictures(file, written, picture, tmp_path):
    write(tmp_path, {file: coco(images=[{"file_name": written}]), picture: None})
    assert load_coco(tmp_path / file)[0] == [tmp_path / picture]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_coco_turns_boxes_that_were_drawn_before_exif(orientation, suffix, tmp_path):
    images = [{"file_name": f"1.{suffix}"}, {"id": 2, "file_name": "2.jpg"}]
    files = {"a.json": coco({"bbox": [2, 4, 10, 6]}, images=images), "2.jpg": 6}
    X, y = load_coco(write(tmp_path, files | {f"1.{suffix}": orientation}) / "a.json")
    with X[0].open("rb") as file:
        bright = ImageOps.exif_transpose(Image.open(file)).point(lambda level: level > 127)
    assert_allclose(y[0]["boxes"], [bright.getbbox()])


def test_coco_keeps_upright_boxes_and_warns_if_it_cannot_tell(tmp_path):
    write(tmp_path, {"a.json": coco({}, images=[{"width": 20, "height": 40}]), "1.jpg": 6})
    assert load_coco(tmp_path / "a.json")[1][0]["boxes"].tolist() == [[15, 5, 20, 15]]
    write(tmp_path, {"a.json": coco({}), "other/1.jpg": 3})
    with pytest.warns(UserWarning, match="taken to be upright"):
        _, (row,) = load_coco(tmp_path / "a.json", tmp_path / "other")
    assert np.array_equal(row["boxes"], [BOX])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (coco({"bbox": [0.1, 0.1, 0.5, 0.5]}), "annotation 99 .*other units"),
        (coco({"id": 1}, {"bbox": [300, 5, 9, 9]}), "annotation 99 .*far outside"),
        (coco({"bbox": [3, 5, -1, 9]}), "annotation 99 .*no box"),
        (coco({"bbox": None, "segmentation": {"counts": "a"}}), "annotation 99 .*no box"),
        (coco({"category_id": 1}), "annotation 99 .*category_id 1"),
        (coco({"image_id": 2}), "annotation 99 .*no picture"),
        (coco(images=[{"width": 80}]), "80 wide"),
        (coco(images=[{}, {}]), "two images"),
        (coco(images=[{"file_name": "2.jpg"}]), "images="),
        (coco(images=[{}, {"id": 2, "file_name": "b/1.jpg"}]), "for both"),
        ("[]", "COCO's format"),
        ("{", "not JSON"),
    ],
    ids=lambda value: value[-20:],
)
def test_coco_error_gives_the_file_and_annotation(text, message, tmp_path):
    with pytest.raises(ValueError, match=f"a.json.*{message}"):
        load_coco(write(tmp_path, {"a.json": text, "1.jpg": None}) / "a.json")


@pytest.mark.parametrize(
    "files",
    [
        {"data.yaml": "train: images/a\nval: ../other/images/a" + NAMES},
        {"data.yaml": "train: t.txt\nval: v.txt" + NAMES, "v.txt": "other/images/a/1.jpg"},
        {"data.yaml": "train: t.txt\nval: ../other/t.txt" + NAMES},
    ],
)
def test_yolo_never_takes_another_split_for_a_missing_one(files, tmp_path):
    write(
        tmp_path,
        files | {"t.txt": "images/a/1.jpg", "images/a/1.jpg": None, "labels/a/1.txt": LINE},
    )
    assert len(load_yolo(tmp_path)[0]) == 1
    with pytest.raises(ValueError, match=r"not found .* of the split 'train'"):
        load_yolo(tmp_path, "val")


def test_yolo_refuses_labels_of_no_picture_while_pictures_have_none(tmp_path):
    files = {"data.yaml": "train: t.txt" + NAMES, "t.txt": "images/1.jpg\nimages/a b.jpg"}
    files |= dict.fromkeys(["images/a b.jpg", "images/of_val.jpg"]) | {"labels/classes.txt": "cat"}
    write(tmp_path, PLAIN | files | dict.fromkeys(["labels/1.txt", "labels/of_val.txt"], LINE))
    assert len(load_yolo(tmp_path)[0]) == 2
    with pytest.raises(ValueError, match=r"a b.jpg' has no label file.*a%20b.txt"):
        load_yolo(write(tmp_path, {"labels/a%20b.txt": LINE}))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (".9 1", "track"),
        (".4 .4 2 .6 .6 0", "with key points"),
        (f"{LINE} {LINE}", "several boxes"),
    ],
)
def test_yolo_tells_longer_lines_from_polygons(more, message, tmp_path):
    with pytest.raises(ValueError, match=f"1.txt, line 2: .*{message}"):
        load_yolo(write(tmp_path, PLAIN | {"labels/1.txt": f"{LINE}\n{LINE} {more}"}))
    at_the_border = "0 .5 .5 .2 .2 .9 1\n0 .5 .5 .2 .2 .9 .3"
    assert len(load_yolo(write(tmp_path, {"labels/1.txt": at_the_border}))[1][0]["boxes"]) == 2


def test_yolo_classes_keep_their_numbers(tmp_path):
    files = {"data.yaml": "train: images\nnames: {1: a, 3: b}", "labels/1.txt": LINE}
    (row,) = load_yolo(write(tmp_path, PLAIN | files))[1]
    assert row["classes"] == ("unused_0", "a", "unused_2", "b")
    with pytest.raises(ValueError, match=r"several classes with the names \['a'\]"):
        load_yolo(write(tmp_path, {"data.yaml": "train: images\nnames: [a, a, b]"}))


def test_coco_gives_the_box_round_a_turned_one_or_a_polygon(tmp_path):
    text = coco(
        {"bbox": [15, 8, 10, 4], "attributes": {"rotation": 90.0}},
        {"attributes": {"rotation": 315}},
        {"bbox": [0, 0, 0, 0], "segmentation": [[15, 5, 25, 5, 25, 15]]},
        {"bbox": [0, 0, 0, 0], "segmentation": [[]]},
    )
    _, (row,) = load_coco(write(tmp_path, {"a.json": text, "1.jpg": None}))
    diamond = np.add([20, 10, 20, 10], 50**0.5 * np.array([-1, -1, 1, 1]))
    assert_allclose(row["boxes"], [[18, 5, 22, 15], diamond, BOX])
    with pytest.raises(ValueError, match=r"has \['a.json', 'b.json'\]. Pass the file"):
        load_coco(write(tmp_path, {"b.json": text}))


def test_coco_refuses_a_file_of_corners(tmp_path):
    text = coco({"bbox": [20, 8, 30, 16]}, {"bbox": [25, 2, 38, 9]}, {"bbox": [1, 1, 5, 5]})
    with pytest.raises(ValueError, match=r"annotation 99 .*2 of the 3 .*x1, y1, x2, y2"):
        load_coco(write(tmp_path, {"a.json": text, "1.jpg": None}))
