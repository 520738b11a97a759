"""The pretrained models. Each is downloaded or exported once, and is then kept.

PyTorch runs in a process of its own, which is this file as a script, so that no fit has it loaded.
"""

import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import files

CACHE = files.CACHE / "defaults"
MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
MINILM_INT8 = "hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx"
SIDES = {"resnet18": 32, "dinov2": 56}  # of a picture, in pixels

# Each model's repository, and its class in transformers.
EXPORTS = {
    "resnet18": ("microsoft/resnet-18", "AutoModelForImageClassification"),
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
    ),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification"),
    "dinov2": ("facebook/dinov2-small", "AutoModel"),
}


def exported(name: str) -> str:
    """Return the path of an export, which has its configuration and tokenizer beside it."""
    if not (CACHE / name).exists():
        files.run(__file__, name)
    return str(CACHE / name / "model.onnx")


def by_optimum(repository: str) -> str:
    """Return the folder that optimum writes. It has an environment of its own: see .ci/servers."""
    folder = CACHE / repository.rpartition("/")[2]
    if not folder.exists():
        root = Path(__file__).parents[3]
        code = (
            "from support.torchvision_import import import_torchvision; import_torchvision()\n"
            "from optimum.exporters.onnx import main_export\n"
            f"main_export({repository!r}, {str(folder)!r}, do_validation=False)"
        )
        subprocess.run(
            [root / ".venv-servers/bin/python", "-c", code], cwd=root / "_unittests", check=True
        )
    return str(folder)


def smollm2_int4() -> str:
    """Return the folder that onnxruntime-genai's builder writes."""
    return files.quantized(files.CACHE / "smollm2-int4")


def export(name: str) -> None:
    """Export a model for inference, with its first output alone."""
    import torch
    import transformers

    repository, kind = EXPORTS[name]
    network = getattr(transformers, kind).from_pretrained(repository).eval()
    folder = CACHE / f"{name}.partial"
    network.config.save_pretrained(folder)
    network.config.use_cache = False
    if name in SIDES:
        inputs = {"pixel_values": torch.zeros(2, 3, SIDES[name], SIDES[name])}
        axes = {0: "batch"}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
        tokenizer.save_pretrained(folder)
        encoded = tokenizer(["a short line of text"] * 2, return_tensors="pt")
        names = ["input_ids", "attention_mask"] + ["token_type_ids"] * (name == "reranker")
        inputs, axes = {key: encoded[key] for key in names}, {0: "batch", 1: "sequence"}

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = network

        def forward(self, tensors: list[torch.Tensor]) -> torch.Tensor:
            return self.model(**dict(zip(inputs, tensors)))[0]

    torch.onnx.export(
        FirstOutput().eval(),
        (list(inputs.values()),),
        folder / "model.onnx",
        input_names=list(inputs),
        output_names=["last_hidden_state" if kind == "AutoModel" else "logits"],
        dynamic_shapes=([axes] * len(inputs),),
        external_data=False,
        verbose=False,
    )
    folder.rename(CACHE / name)


if __name__ == "__main__":
    export(sys.argv[1])
