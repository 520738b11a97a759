"""Compare ``OnnxDetector().fit`` with Ultralytics' trainer: the same start, pictures and epochs.

The start is a published YOLOv8n for other classes, at 320 pixels. Only its ONNX file is published,
so its weights are put back into Ultralytics' model, with batch normalisation that changes no
output. Each fit has a new process, which is timed whole. Both exports are scored by us, on the
test split. Run it with the Python of ``.ci/servers``, which has Ultralytics.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
sys.path += [str(HERE / "defaults"), str(HERE.parents[1] / "_unittests")]
SIZE = 320


def import_ultralytics():
    from support.torchvision_import import import_torchvision

    import_torchvision()
    from ultralytics import YOLO

    return YOLO


def convert(start: str, data: str, folder: str) -> None:
    """Write the start as ``start.pt``, and check that it gives the file's own outputs."""
    import numpy as np
    import onnx
    import onnxruntime
    import torch
    from PIL import Image

    yolo = import_ultralytics()("yolov8n.yaml")
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(start).graph.initializer}
    count = len(weights["model.22.cv3.0.2.bias"])
    network = type(yolo.model)("yolov8n.yaml", nc=count, verbose=False).eval()
    network.load_state_dict({k: torch.tensor(w) for k, w in weights.items()}, strict=False)

    def unfold(norm, x, bias):
        norm.running_mean, norm.running_var = x.mean((0, 2, 3)), x.var((0, 2, 3))
        norm.weight.data, norm.bias.data = (
            (norm.running_var + norm.eps).sqrt(),
            bias + x.mean((0, 2, 3)),
        )

    hooks = [
        block.bn.register_forward_pre_hook(lambda norm, given, b=bias: unfold(norm, *given, b))
        for name, block in network.named_modules()
        if hasattr(block, "bn")
        for bias in [torch.tensor(weights[f"{name}.conv.bias"])]
    ]
    paths = sorted(Path(data).with_name("images").glob("train/*"))[:32]
    x = np.float32([Image.open(path).resize((SIZE, SIZE)) for path in paths]).transpose(0, 3, 1, 2)
    with torch.no_grad():
        outputs = network(torch.from_numpy(x / 255))[0]
    for hook in hooks:
        hook.remove()
    (expected,) = onnxruntime.InferenceSession(start).run(None, {"images": x / 255})
    np.testing.assert_allclose(outputs, expected, 1e-3, 1e-2)
    torch.save({"model": network, "train_args": {}}, f"{folder}/start.pt")


def ours(start: str, data: str, folder: str, epochs: str) -> None:
    from onnxcustom import OnnxDetector
    from onnxcustom.datasets import load_yolo

    detector = OnnxDetector(start, max_iter=int(epochs) or "auto", random_state=0)
    detector.fit(*load_yolo(data)).export(f"{folder}/ours.onnx", interface="source")
    Path(folder, "epochs").write_text(str(detector.n_iter_))


def theirs(start: str, data: str, folder: str, epochs: str) -> None:
    """Train with its defaults, but with no validation and no plots, which we do not time either."""
    yolo = import_ultralytics()(f"{folder}/start.pt")
    from ultralytics.models.yolo.detect import DetectionTrainer
    from ultralytics.utils import torch_utils

    torch_utils.NUM_THREADS = os.cpu_count()  # it would leave one core idle
    DetectionTrainer.validate = lambda self: ({}, 0.0)
    DetectionTrainer.final_eval = lambda self: None
    quiet = {"val": False, "plots": False, "project": folder, "device": "cpu"}
    yolo.train(data=data, epochs=int(epochs), imgsz=SIZE, **quiet)
    shutil.move(yolo.export(format="onnx", imgsz=SIZE, simplify=False), f"{folder}/theirs.onnx")


def main() -> None:
    import data

    from onnxcustom import OnnxDetector
    from onnxcustom.datasets import load_yolo

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", default="0", help="by default, as many as we choose")
    epochs, yaml = parser.parse_args().epochs, str(data.blood_cells())
    test = load_yolo(yaml, "test")
    with tempfile.TemporaryDirectory() as folder:
        (start := Path(folder, "start.onnx")).write_bytes(data.yolov8n())
        env = os.environ | {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": folder}

        def run(*arguments: str) -> float:
            began, (name, *more) = time.perf_counter(), arguments
            command = [sys.executable, __file__, "--run", name, start, yaml, folder, *more]
            subprocess.run(command, check=True, env=env, stdout=sys.stderr)
            return time.perf_counter() - began

        def score(model: Path) -> float:
            return OnnxDetector(model, max_iter=0).fit(*test).score(*test)

        run("convert")
        print(f"as it came: mAP {score(start):.3f}")
        for name in ("ours", "theirs"):
            seconds = run(name, epochs)
            epochs, found = Path(folder, "epochs").read_text(), score(Path(folder, f"{name}.onnx"))
            print(f"{name}: mAP {found:.3f} after {epochs} epochs, in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        globals()[sys.argv[2]](*sys.argv[3:])
    else:
        main()
