import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from onnxcustom.data.boxes import read_boxes
from onnxcustom.tasks.detection.average_precision import mean_average_precision

BOX = {"boxes": [[0, 0, 10, 10]], "labels": ["cat"]}
NOTHING = {"boxes": [], "labels": [], "scores": []}


def scene(rng, detections):
    """Draw boxes on a coarse grid, so that scores tie, and IoUs tie and fall on thresholds."""
    n, m = rng.integers(8), rng.integers(detections)
    starts = rng.integers(0, 4, (n + 3, 2))
    boxes = np.hstack([starts, starts + rng.integers(3, 8, starts.shape)])
    labels, near = rng.integers(1, 4, n + 3), rng.integers(n + 3, size=m)
    truth = {"boxes": boxes[:n], "labels": labels[:n], "crowd": rng.random(n) < 0.2}
    return truth, {
        "boxes": boxes[near] + rng.integers(-1, 2, (m, 4)),
        "labels": np.where(rng.random(m) < 0.8, labels[near], rng.integers(6, size=m)),
        "scores": rng.random(m).round(1),
    }


def as_coco(rows):
    coco, annotations = COCO(), []
    for image, row in enumerate(rows):
        for i, (x1, y1, x2, y2) in enumerate(row["boxes"].tolist()):
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image,
                    "category_id": int(row["labels"][i]),
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                    "iscrowd": int(row["crowd"][i]) if "crowd" in row else 0,
                    "score": row["scores"][i] if "scores" in row else None,
                }
            )
    images, categories = ([{"id": i} for i in range(n)] for n in (len(rows), 6))
    coco.dataset = {"images": images, "categories": categories, "annotations": annotations}
    coco.createIndex()
    return coco


@pytest.mark.parametrize(("seed", "pictures", "most"), [(0, 60, 12), (1, 40, 30), (2, 5, 700)])
def test_equals_pycocotools(seed, pictures, most):
    rng = np.random.default_rng(seed)
    y, found = zip(*(scene(rng, most) for _ in range(pictures)))
    peer = COCOeval(as_coco(y), as_coco(found), "bbox")
    peer.evaluate(), peer.accumulate(), peer.summarize()
    assert peer.stats[0] > 0.01
    assert mean_average_precision(read_boxes(y), found) == pytest.approx(peer.stats[0], abs=1e-9)


@pytest.mark.parametrize(("misses", "expected"), [(99, 0.01), (100, 0)])
def test_only_a_hundred_detections_of_a_class_count(misses, expected):
    found = {
        "boxes": [[20, 20, 30, 30]] * (5 + misses) + BOX["boxes"],
        "labels": ["dog"] * 5 + ["cat"] * (misses + 1),
        "scores": np.linspace(1, 0, misses + 6),
    }
    assert mean_average_precision(read_boxes([BOX]), [found]) == pytest.approx(expected)


def test_pictures_without_boxes_or_detections():
    y = read_boxes([BOX, None])
    assert mean_average_precision(y, [NOTHING, NOTHING]) == 0
    assert mean_average_precision(y, [BOX | {"scores": [0.5]}, NOTHING]) == 1


@pytest.mark.parametrize(
    ("y", "found", "message"),
    [
        ([BOX], [], "1 rows.* 0 pictures"),
        ([None, BOX | {"crowd": [True]}], [NOTHING] * 2, "no boxes"),
        ([BOX], [BOX | {"labels": [0], "scores": [1]}], "with names, or with numbers"),
    ],
)
def test_refuses_what_has_no_score(y, found, message):
    with pytest.raises(ValueError, match=message):
        mean_average_precision(read_boxes(y), found)
