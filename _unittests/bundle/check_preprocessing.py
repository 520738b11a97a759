"""What `Images` gives a network, against the libraries whose configuration it reads.

``make test`` runs this file in a process of its own, with timm and torchvision on the path.
"""

import json
from dataclasses import replace
from functools import cache
from unittest.mock import Mock

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from onnxcustom import Images
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.image_processors import FAMILIES, ImageProcessorSettings, name_class
from onnxcustom.bundle.pictures import read_resizing
from onnxcustom.models.images import unserved
from onnxcustom.models.recipe import Problem, Recipe
from onnxcustom.processors.images import _prepared

from support import parse
from support.torchvision_import import import_torchvision

SHAPES = (40, 57), (61, 33), (49, 131), (32, 32), (24, 24), (17, 22)
NOISE = [np.random.default_rng(s).integers(0, 256, (*s, 3), np.uint8) for s in SHAPES]
PICTURES = [64 + picture // 2 for picture in NOISE]
"""Pillow clips an overshoot after the first side, and which that is depends on its version."""
SIDES = {"height": 32, "width": 32}
CROP = {"do_center_crop": True, "crop_size": 24}
OWN = {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}
VARIANTS = [
    {"size": 32, "crop_size": 24},
    {"size": {"height": 32, "width": 64}, "do_center_crop": False, "do_normalize": False},
    {"size": {"shortest_edge": 32}, **CROP, "do_normalize": True, "rescale_factor": 1 / 127.5},
    {"size": {"shortest_edge": 32, "longest_edge": 70}, "do_center_crop": False},
    {"size": {"max_height": 32, "max_width": 32}, "do_pad": True, "pad_size": SIDES}
    | {"do_center_crop": False},
]


PROBLEM = Problem(Mock(), Mock(), Mock())


@pytest.fixture(autouse=True, scope="module")
def _torchvision():
    import_torchvision()


@cache
def window(sides="H,W"):
    return parse(f"g (float[N,3,{sides}] x) => (float[N,3,A,B] y) {{ y = Identity(x) }}")


def build(files, sides="H,W", metadata=None, **arguments):
    model = onnx.ModelProto.FromString(window(sides).SerializeToString())
    onnx.helper.set_model_props(model, metadata or {})
    companions = {name: json.dumps(file).encode() for name, file in files.items()}
    bundle = replace(Bundle.load(model), companions=companions)
    return Images(Mock(Recipe, build=lambda problem: bundle), **arguments).build(PROBLEM)


def check(bundle, library, pictures=PICTURES, levels=2):
    """Both the nodes and the reading of files give what the library does, to a level or two."""
    session = onnxruntime.InferenceSession(bundle.to_onnx({}).SerializeToString())
    for picture in pictures:
        expected = np.asarray(library(Image.fromarray(picture)))
        for raw in picture, _prepared(picture, bundle.config.resizing, "RGB"):
            (given,) = session.run(None, {"x": raw[None]})[0]
            assert given.shape == expected.shape, picture.shape
            errors = abs(given - expected) * bundle.arrays["images.std"] * 255
            assert errors.max() < levels + 0.01 and errors.mean() < 0.5, picture.shape


def processor_class(kind, backend="Pil"):
    import transformers

    name = f"{kind}ImageProcessor"
    return getattr(transformers, name + backend, None) or getattr(transformers, name)


def processor_of(file, kind, backend="Pil"):
    processor = processor_class(kind, backend).from_dict(file | {"apply_ocr": False})
    return lambda image: processor(image, return_tensors="pt")["pixel_values"][0]


def named(kind, **settings):
    return {
        "preprocessor_config.json": {"image_processor_type": f"{kind}ImageProcessor"} | settings
    }


def test_every_image_processor_is_in_the_table_or_refused_by_name():
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    seen = set()
    for model_type, names in IMAGE_PROCESSOR_MAPPING_NAMES.items():
        for name in filter(None, names.values()):
            seen.add(kind := name_class({"image_processor_type": name}, None))
            guessed = name_class({}, model_type)
            assert guessed not in FAMILIES or FAMILIES[guessed] == FAMILIES[kind], model_type
    assert seen > FAMILIES.keys()
    for kind in seen - FAMILIES.keys():
        with pytest.raises(ValueError, match=f"{kind} is not known. Pass resize .*, mean and std"):
            build(named(kind))
    overridden = build(named("Donut"), size=8, resize="stretch", **OWN)
    assert "Donut" in unserved(overridden)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_class_is_matched_with_its_defaults_and_with_other_settings(kind):
    saved = json.loads(processor_class(kind)().to_json_string())
    full, bare = (ImageProcessorSettings(file, kind).read() for file in (saved, {}))
    assert full.resizing == bare.resizing and np.allclose([full.mean], [bare.mean])
    assert np.allclose([full.std], [bare.std])
    if kind != "MobileViT":  # whose default crop is larger than the picture
        check(build({"preprocessor_config.json": saved}), processor_of(saved, kind), PICTURES[:1])
    for variant in VARIANTS:
        file = {"feature_extractor_type": f"{kind}FeatureExtractor"} | variant
        if ImageProcessorSettings(file, kind).read().unknown_resizing:
            continue
        try:
            (library := processor_of(file, kind))(Image.fromarray(PICTURES[0]))
        except (ValueError, TypeError):  # nobody has such a file
            continue
        check(build({"preprocessor_config.json": file}), library)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": 24, "resample": 0}),
        ("CLIP", {"size": 28, "crop_size": 21, "resample": 0}),
        ("ViT", {"size": 24, "resample": 1}),
        ("ViT", {"size": 24, "do_rescale": False, "image_mean": [99] * 3, "image_std": [50] * 3}),
        ("EfficientNet", {"size": 24, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("EfficientNet", {"size": 24, "include_top": False}),
        ("Detr", {"size": 24, "max_size": 49}),
        ("Sam", {"size": {"longest_edge": 33}, "pad_size": {"height": 33, "width": 33}}),
    ],
)
def test_filters_and_offsets_are_those_of_the_torchvision_backend(kind, settings):
    check(build(named(kind, **settings)), processor_of(settings, kind, backend=""), NOISE)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("ViT", {"do_sharpen": True}, "do_sharpen"),
        ("ViT", {"resample": 4}, "resample=4"),
        ("ViT", {"size": "large"}, "a size is 'large'"),
        ("DPT", {"keep_aspect_ratio": True}, "keep_aspect_ratio"),
        ("DPT", {"ensure_multiple_of": 14}, "ensure_multiple_of=14"),
        ("Detr", {"pad_size": 1333}, "pad_size"),
        ("MobileViT", {}, "less than its crop"),
    ],
)
def test_a_setting_that_is_not_followed_is_named_and_can_be_overridden(kind, settings, message):
    with pytest.raises(ValueError, match=f"{message}.*Pass resize"):
        build(named(kind, **settings))
    assert build(named(kind, **settings), size=8, resize="crop", **OWN).config.resizing.keep_aspect


def test_processor_config_comes_first_and_the_model_type_names_a_class():
    inner = {"size": 32, "crop_size": 24}
    files = {"processor_config.json": {"image_processor": inner, "other": 1}}
    files |= {"config.json": {"model_type": "clip"}, "preprocessor_config.json": {"size": 9}}
    check(build(files), processor_of(inner, "CLIP"))
    off = build(files).with_config(image_processor=None)
    file = json.loads(off.companions["processor_config.json"])
    assert file["other"] == 1 and file["image_processor"]["do_resize"] is False


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        *((kind, {"size": 32, **OWN}) for kind in ("ViT", "CLIP", "DeiT", "ConvNext", "Levit")),
        *((kind, {"size": 32, **OWN}) for kind in ("PoolFormer", "EfficientNet", "Detr", "Sam")),
        ("ViT", {"size": (20, 32), "resize": "crop"}),
        ("CLIP", {"size": (20, 32), "resize": "stretch"}),
        ("CLIP", {"sides": "20,32"}),
        ("Yolos", {"size": 32, "resize": "stretch"}),
    ],
)
def test_overrides_are_written_so_that_transformers_follows_them(kind, arguments):
    bundle = build(named(kind), **arguments)
    assert unserved(bundle) is None
    check(bundle, processor_of(bundle.config.image_processor, kind))


def test_what_a_configuration_cannot_state_is_named():
    assert "resize='pad'" in unserved(build(named("ViT"), resize="pad"))
    assert "resize='crop'" in unserved(build(named("Segformer"), resize="crop"))
    assert "mean=[0.1, 0.2, 0.3]" in unserved(build(named("MobileViT", size=288), **OWN))
    assert unserved(build({}, size=8, resize="pad", mean=0)) is None
    files = named("CLIP")
    assert build(files).config.image_processor == files["preprocessor_config.json"]


def timm_transform(file, **how):
    import timm.data

    return timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=file, **how))


@pytest.mark.parametrize("mode", [None, "center", "squash", "border"])
@pytest.mark.parametrize(
    "settings",
    [
        {"input_size": [3, 24, 24]},
        {"input_size": [3, 21, 32], "crop_pct": 0.95, "interpolation": "bilinear", **OWN},
        {"input_size": [3, 24, 24], "crop_pct": 1.0, "interpolation": "lanczos"},
    ],
)
def test_timm_is_matched(mode, settings):
    file = settings | {"crop_mode": mode}
    check(build({"config.json": {"pretrained_cfg": file}}), timm_transform(file))


def test_overrides_are_written_so_that_timm_follows_them():
    file = {"input_size": [3, 24, 24], "test_input_size": [3, 32, 32], "test_crop_pct": 1.0}
    files = {"config.json": {"pretrained_cfg": file}}
    check(build(files, "32,32"), timm_transform(file, use_test_size=True))
    for arguments in {"size": 20, **OWN}, {"resize": "stretch"}:
        bundle = build(files, **arguments)
        assert unserved(bundle) is None
        for use_test_size in (False, True):
            check(bundle, timm_transform(bundle.config.timm_transform, use_test_size=use_test_size))


def test_a_classifier_of_ultralytics_is_cropped_with_no_warning(caplog):
    from torchvision import transforms

    metadata = {"task": "classify", "imgsz": "[224, 224]"}
    steps = [transforms.Resize(24), transforms.CenterCrop(24), transforms.ToTensor()]
    check(bundle := build({}, metadata=metadata, size=24), transforms.Compose(steps))
    assert bundle.config.ultralytics_size == (24, 24) and unserved(bundle) is None
    assert not caplog.records
    assert "mean=" in unserved(build({}, metadata=metadata, **OWN))


@pytest.mark.parametrize("metadata", [{}, {"task": "detect", "imgsz": "[24, 32]"}])
def test_pad_centres_a_picture_on_grey_and_says_where(metadata):
    import torch

    bundle = build({}, "24,32", metadata, resize="pad", mean=0)

    def letterbox(image):
        scale = min(24 / image.height, 32 / image.width)
        tall, wide = round(image.height * scale), round(image.width * scale)
        top, left = (24 - tall) // 2, (32 - wide) // 2
        located = bundle.config.resizing.locate(image.height, image.width)
        assert located == ((tall / image.height, wide / image.width), (top, left))
        x = torch.tensor(np.array(image) / 255).permute(2, 0, 1)[None]
        canvas = np.full((3, 24, 32), 114 / 255)
        canvas[:, top : top + tall, left : left + wide] = torch.nn.functional.interpolate(
            x, (tall, wide), mode="bilinear", antialias=not metadata
        )[0]
        return canvas

    check(bundle, letterbox)


def test_a_resizing_that_was_stored_with_fewer_fields_leaves_its_own_size_alone():
    stored = {"input": "x", "size": [4, 4], "canvas": [6, 6], "keep_aspect": True}
    resizing = read_resizing(stored | {"filter": "bilinear"})
    assert resizing.locate(4, 4) == ((1, 1), (0, 0))
    assert resizing.locate(12, 24) == ((0.5, 0.5), (-1, -4))
    assert _prepared(PICTURES[0], resizing, "RGB").shape == (4, 4, 3)
