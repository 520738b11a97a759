"""The benchmark's cases and their data. Every entrant trains them with Adam on the log loss."""

from dataclasses import dataclass, replace

import numpy as np

OURS, EAGER, COMPILED, GROUPED = "onnxcustom", "PyTorch", "torch.compile", "length-grouped"
INT8 = "onnxcustom-int8"
SHORT = "-short"
MLP_PEERS = ("scikit-learn", EAGER, "JAX", "onnxruntime-training")


@dataclass(frozen=True)
class Case:
    name: str
    kind: str
    """"mlp", "image", "sequence", "tokens" (MiniLM on ids), "text" (MiniLM), or "language"."""
    shape: tuple[int, ...]
    """Of one row; for real text, the most tokens that are kept."""
    classes: int
    rows: int
    batch: int
    epochs: int
    hidden: tuple[int, ...] = ()
    rate: float = 1e-3
    peers: tuple[str, ...] = (EAGER,)
    trains: str = "all"
    """Or "lora", or "head"."""
    shuffle: bool = True
    """Each library shuffles in its own way. Without it, all have the same rows in each update."""
    recompute: bool = False
    """Texts are joined until each row is full, and activations are computed again."""

    @property
    def network(self) -> str:
        return self.name.removesuffix(SHORT)

    @property
    def steps_per_epoch(self) -> int:
        return self.rows // self.batch

    @property
    def layers(self) -> list[int]:
        return [*self.shape, *self.hidden, self.classes]

    @property
    def has_text(self) -> bool:
        return self.kind in ("text", "language")

    def resized(self, steps: int | None, epochs: int | None) -> "Case":
        rows = (steps or self.steps_per_epoch) * self.batch
        return replace(self, rows=rows, epochs=epochs or self.epochs)

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Noisy rows around a centre for each class; or tokens, of which some betray the class."""
        rng = np.random.default_rng(0)
        y = rng.integers(0, self.classes, self.rows)
        if self.kind == "tokens":
            X = rng.integers(2000, 20000, (self.rows, *self.shape))
            return np.where(rng.random(X.shape) < 0.05, 3000 + y[:, None], X), y
        centres = rng.standard_normal((self.classes, *self.shape), np.float32)
        X = rng.standard_normal((self.rows, *self.shape), np.float32)
        strength = np.float32((2 if self.kind == "mlp" else 8) / np.sqrt(X[0].size))
        for label, centre in enumerate(centres):
            X[y == label] += strength * centre
        return X, y


ARRAYS = {"peers": (EAGER, COMPILED), "shuffle": False}
TEXT = {"peers": (EAGER, GROUPED, COMPILED), "shuffle": False}
ADAPTED = TEXT | {"peers": (INT8, *TEXT["peers"]), "trains": "lora"}
LONG = {"trains": "lora", "shuffle": False, "recompute": True}
CASES = {
    case.name: case
    for case in (
        Case("resnet18", "image", (3, 160, 160), 10, 192, 16, 2, rate=1e-4, **ARRAYS),
        Case("mobilenet", "image", (3, 128, 128), 10, 480, 16, 2, rate=1e-4, **ARRAYS),
        Case("minilm-text", "text", (128,), 2, 128, 32, 2, rate=5e-5, **TEXT),
        Case("minilm-text-lora", "text", (128,), 2, 160, 32, 2, **ADAPTED),
        Case("smollm2", "language", (128,), 0, 24, 8, 2, **ADAPTED),
        Case("smollm2-long", "language", (1024,), 0, 4, 4, 1, **LONG),
        Case("lstm", "sequence", (60, 32), 10, 3_840, 64, 4, (128, 128), **ARRAYS),
        Case("tiny", "mlp", (20,), 3, 16_000, 32, 20, (32,), peers=MLP_PEERS),
        Case("small", "mlp", (64,), 10, 20_000, 200, 50, (100,), peers=MLP_PEERS),
        Case("mnist", "mlp", (784,), 10, 12_800, 128, 12, (256, 128), peers=MLP_PEERS),
        Case("wide", "mlp", (1024,), 10, 5_120, 512, 6, (1024, 1024), peers=MLP_PEERS),
        Case("cnn", "image", (1, 28, 28), 10, 3_200, 64, 4, peers=(EAGER, "OrtModule")),
        Case("resnet", "image", (3, 32, 32), 10, 1_280, 64, 3, peers=(EAGER, "OrtModule")),
        Case("minilm", "tokens", (64,), 4, 160, 16, 3, rate=1e-4),
        Case("minilm-lora", "tokens", (64,), 4, 160, 16, 4, trains="lora", peers=(INT8, EAGER)),
        Case("minilm-head", "tokens", (64,), 4, 160, 16, 10, trains="head"),
    )
}
SHORT_STEPS = {
    "smollm2": 6, "minilm-text-lora": 5, "minilm-text": 4, "resnet18": 12, "mobilenet": 20,
    "lstm": 60, "resnet": 20,
}  # fmt: skip
"""Each of these cases has a twin of one such epoch, in which the start counts for much."""
for name, steps in SHORT_STEPS.items():
    peers = tuple(peer for peer in CASES[name].peers if peer in (INT8, EAGER))
    CASES[name + SHORT] = replace(CASES[name].resized(steps, 1), name=name + SHORT, peers=peers)
