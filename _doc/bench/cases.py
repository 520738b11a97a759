"""The benchmark's cases and their data. Every entrant trains them with Adam on the log loss."""

from dataclasses import dataclass

import numpy as np

MLP_PEERS = ("scikit-learn", "PyTorch", "JAX", "onnxruntime-training")


@dataclass(frozen=True)
class Case:
    name: str
    kind: str
    """"mlp", "image" or "text"."""
    shape: tuple[int, ...]
    """Of one row."""
    classes: int
    rows: int
    batch: int
    epochs: int
    hidden: tuple[int, ...] = ()
    rate: float = 1e-3
    peers: tuple[str, ...] = ("PyTorch",)

    @property
    def steps_per_epoch(self) -> int:
        return self.rows // self.batch

    @property
    def layers(self) -> list[int]:
        return [*self.shape, *self.hidden, self.classes]

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Noisy rows around a centre for each class; or tokens, of which some betray the class."""
        rng = np.random.default_rng(0)
        y = rng.integers(0, self.classes, self.rows)
        if self.kind == "text":
            X = rng.integers(2000, 20000, (self.rows, *self.shape))
            return np.where(rng.random(X.shape) < 0.05, 3000 + y[:, None], X), y
        centres = rng.standard_normal((self.classes, *self.shape), np.float32)
        X = rng.standard_normal((self.rows, *self.shape), np.float32)
        strength = np.float32((2 if self.kind == "mlp" else 8) / np.sqrt(X[0].size))
        for label, centre in enumerate(centres):
            X[y == label] += strength * centre
        return X, y


CASES = {
    case.name: case
    for case in (
        Case("tiny", "mlp", (20,), 3, 16_000, 32, 20, (32,), peers=MLP_PEERS),
        Case("small", "mlp", (64,), 10, 20_000, 200, 50, (100,), peers=MLP_PEERS),
        Case("mnist", "mlp", (784,), 10, 12_800, 128, 12, (256, 128), peers=MLP_PEERS),
        Case("wide", "mlp", (1024,), 10, 5_120, 512, 6, (1024, 1024), peers=MLP_PEERS),
        Case("cnn", "image", (1, 28, 28), 10, 3_200, 64, 4, peers=("PyTorch", "OrtModule")),
        Case("resnet", "image", (3, 32, 32), 10, 1_280, 64, 3, peers=("PyTorch", "OrtModule")),
        Case("minilm", "text", (64,), 4, 160, 16, 3, rate=1e-4),
        Case("minilm-lora", "text", (64,), 4, 160, 16, 4),
        Case("minilm-head", "text", (64,), 4, 160, 16, 10),
    )
}
