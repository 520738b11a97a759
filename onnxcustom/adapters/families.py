"""Where the files of onnxruntime-genai's builder differ from the PyTorch models that they are of.

The builder names the layers of every model as Llama does, and folds a norm's offset into it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.frontend.modules import GENAI


@dataclass(frozen=True)
class Family:
    modules: Mapping[str, str] = field(default_factory=dict)
    """PyTorch's name for the end of the builder's. Parts of one module are in their order."""
    norm_offset: float = 0
    """What a norm adds to its weight before it scales by it."""

    def module_of(self, built: str) -> str:
        """Return PyTorch's name of a module of the builder's."""
        end = next((end for end in self.modules if built.endswith(f".{end}")), None)
        return built if end is None else built.removesuffix(end) + self.modules[end]

    def position_of(self, built: str) -> int:
        """Return a number by which the parts of one module sort."""
        return next((i for i, end in enumerate(self.modules) if built.endswith(f".{end}")), 0)


_LIKE_LLAMA = ("granite", "llama", "mistral", "olmo", "qwen2", "qwen3", "smollm3")
_FAMILIES = {
    **dict.fromkeys(_LIKE_LLAMA, Family()),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), Family(norm_offset=1)),
    "lfm2": Family({
        "mlp.gate_proj": "feed_forward.w1", "mlp.up_proj": "feed_forward.w3",
        "mlp.down_proj": "feed_forward.w2", "self_attn.o_proj": "self_attn.out_proj",
    }),
    "phi": Family({"self_attn.o_proj": "self_attn.dense"}),
    "phi3": Family({
        **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
        **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    }),
}  # fmt: skip
_NORMS = {
    r"\.attn\.([qk])_norm\.layernorm\.": r".self_attn.\1_norm.",
    r"\.layers\.\d+\.final_norm_layernorm\.": ".norm.",
}


def family_of(bundle: Bundle) -> Family | None:
    """Find how a model's names differ from PyTorch's; None if the builder's family is unknown."""
    kind = bundle.config.get("genai_type")
    if bundle.structure().producer_name != GENAI and kind is None:
        return Family()
    return _FAMILIES.get(kind)


def parameter_of(stored: str) -> str:
    """Return PyTorch's name of a norm's weight that the builder has renamed."""
    for pattern, replacement in _NORMS.items():
        stored = re.sub(pattern, replacement, stored)
    return stored
