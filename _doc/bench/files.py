"""The files that a case needs. Each is downloaded or made once, and is then kept."""

import subprocess
import sys
import zlib
from pathlib import Path

import texts
from cases import Case

CACHE = Path(__file__).parents[2] / "build/bench"
NETWORKS = Path(__file__).with_name("networks.py")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def files_for(case: Case, cache: Path) -> tuple[str, str]:
    """The ONNX model, and the folder that PyTorch loads if the model is pretrained."""
    cache.mkdir(parents=True, exist_ok=True)
    if case.has_text and not (cache / texts.CORPUS).exists():
        texts.write_corpus(cache / texts.CORPUS)
    if case.kind == "language":
        return quantized(cache / "smollm2-int4"), pretrained(SMOLLM2)
    if case.kind in ("tokens", "text"):
        download(converted := "Xenova/all-MiniLM-L6-v2", "config.json", "tokenizer.json")
        model = download(converted, "onnx/model.onnx")
        return str(model), pretrained("sentence-transformers/all-MiniLM-L6-v2")
    recipe = NETWORKS.read_bytes() + repr(case.layers).encode()
    if not (model := cache / f"{case.network}-{zlib.crc32(recipe):08x}.onnx").exists():
        run(NETWORKS, case.network, model)
    return str(model), ""


def download(repository: str, *names: str) -> Path:
    """Gives the last of the files."""
    from huggingface_hub import hf_hub_download

    return [Path(hf_hub_download(repository, name)) for name in names][-1]


def pretrained(repository: str) -> str:
    return str(download(repository, "config.json", "tokenizer.json", "model.safetensors").parent)


def quantized(folder: Path) -> str:
    if not (folder / "tokenizer.json").exists():  # which the builder writes after the model
        options = ["-p", "int4", "-e", "cpu", "-c", folder.with_name("builder")]
        options += ["--extra_options", "hf_token=false"]
        run("-m", "onnxruntime_genai.models.builder", "-m", SMOLLM2, "-o", folder, *options)
    return str(folder)


def run(*arguments: object) -> None:
    job = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if job.returncode:
        raise SystemExit(f"{job.args} failed:\n{job.stderr}")
