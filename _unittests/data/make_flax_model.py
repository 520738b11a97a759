"""Write flax.onnx, and in flax.npz an input, a seed, and JAX's gradient of every parameter.

It needs ``pip install jax2onnx``, which the tests do not. The files were made with version 0.17.1.
"""

from pathlib import Path

import jax
import numpy as np
import onnx
from flax import nnx
from jax2onnx import to_onnx

HERE = Path(__file__).parent


class Network(nnx.Module):
    """Patches by a channels-last convolution, attention over them, and a linear head."""

    def __init__(self, rngs):
        self.patches = nnx.Conv(3, 8, (3, 3), strides=2, rngs=rngs)
        self.norm = nnx.LayerNorm(8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.head = nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        x = nnx.gelu(self.patches(x)).reshape(x.shape[0], 9, 8)
        return self.head((x + self.attention(self.norm(x))).mean(1))


rng = np.random.default_rng(0)
structure, state = nnx.split(Network(nnx.Rngs(0)))
state = jax.tree.map(lambda p: p + 0.1 * rng.standard_normal(p.shape, np.float32), state)
x, seed = rng.standard_normal((5, 6, 6, 3), np.float32), rng.standard_normal((5, 3), np.float32)
gradients = jax.grad(lambda state: (nnx.merge(structure, state)(x) * seed).sum())(state)
np.savez(
    HERE / "flax.npz",
    x=x,
    seed=seed,
    values=np.concatenate([p.ravel() for p in jax.tree.leaves(state)]),
    gradients=np.concatenate([g.ravel() for g in jax.tree.leaves(gradients)]),
)
model = to_onnx(nnx.merge(structure, state), [("batch", 6, 6, 3)])
onnx.save(model, HERE / "flax.onnx")
