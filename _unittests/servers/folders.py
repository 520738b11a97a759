"""Tiny models with random weights, in folders that their own libraries write."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from optimum.exporters.onnx import main_export
from PIL import Image
from sentence_transformers import SentenceTransformer, models

TEXT = "the film is good a bad plot in paris rome"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *TEXT.split()]
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.2}


def bert(name, kind, task, **settings):
    torch.manual_seed(0)
    config = transformers.BertConfig(len(WORDS), max_position_embeddings=16, **SIZES | settings)
    getattr(transformers, kind)(config).save_pretrained(source := f"{name}.torch")
    (vocabulary := Path(source, "vocab.txt")).write_text("\n".join(WORDS))
    transformers.BertTokenizerFast(vocabulary, model_max_length=16).save_pretrained(source)
    main_export(source, name, task, do_validation=False)


def for_the_web(source, name):
    """With its weights in two data files, as transformers.js has large models."""
    shutil.copytree(source, name, ignore=shutil.ignore_patterns("*.onnx"))
    model, files = onnx.load(f"{source}/model.onnx"), ["model.onnx_data", "model.onnx_data_1"]
    for i, tensor in enumerate(t for t in model.graph.initializer if len(t.raw_data) > 1024):
        onnx.external_data_helper.set_external_data(tensor, files[i % 2])
    Path(name, "onnx").mkdir()
    onnx.save(model, f"{name}/onnx/model.onnx")
    config = json.loads((file := Path(name, "config.json")).read_text())
    file.write_text(
        json.dumps(config | {"transformers.js_config": {"use_external_data_format": 2}})
    )


def embedder(source, name):
    modules = [models.Transformer(f"{source}.torch"), models.Pooling(32), models.Normalize()]
    SentenceTransformer(modules=modules).save(name)
    Path(name, "model.safetensors").unlink()
    Path(name, "onnx").mkdir()
    shutil.copy(f"{source}/model.onnx", f"{name}/onnx")


def vit(name):
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=5, **SIZES)
    transformers.ViTForImageClassification(config).save_pretrained(source := f"{name}.torch")
    transformers.ViTImageProcessor(size=16).save_pretrained(source)
    main_export(source, name, "image-classification", do_validation=False)


def llama(name):
    here = Path(__file__).parent
    python = here.parents[1] / ".venv-test/bin/python"
    subprocess.run([python, here / "build_llama.py", name], check=True, capture_output=True)


def yolo(name, kind="yolo11n-cls", size=32, **options):
    from ultralytics import YOLO

    torch.manual_seed(0)
    model = YOLO(f"{kind}.yaml")
    for module in model.model.modules():  # so that a random network passes its input on
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    model.model.train()(torch.rand(32, 3, 1, 1) + 0.1 * torch.randn(32, 3, size, size))
    shutil.move(model.export(format="onnx", imgsz=size, simplify=False, **options), name)


def photos(name):
    rng = np.random.default_rng(0)
    for channel, kind in enumerate(["red", "green", "blue"]):
        Path(name, kind).mkdir(parents=True)
        for i in range(3):
            pixels = rng.integers(0, 60, (40 + 5 * i, 48, 3)) + 180 * np.eye(3, dtype=int)[channel]
            Image.fromarray(pixels.astype(np.uint8)).save(f"{name}/{kind}/{i}.png")


def make_all():
    bert("bert", "BertForSequenceClassification", "text-classification", num_labels=2)
    bert("encoder", "BertModel", "feature-extraction")
    for_the_web("bert", "web-bert")
    embedder("encoder", "minilm")
    vit("vit")
    llama("llama")
    yolo("yolo-cls.onnx")
    photos("photos")
