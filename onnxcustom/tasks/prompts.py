"""The texts that sentence-transformers puts before an embedder's items, such as "query: "."""

from __future__ import annotations

from typing import Any

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.messages import hint
from onnxcustom.processors.text.reader import TextProcessor

Prompt = str | tuple[str, ...] | None
"""A name, or those for a row's first item and for its others. "auto" is the model's default."""


def read_prompt(prompt: Any) -> Prompt:
    """Check the parameter."""
    if isinstance(prompt, str | None):
        return prompt
    if isinstance(prompt, list | tuple) and [isinstance(x, str) for x in prompt] == [True, True]:
        return tuple(prompt)
    raise ValueError(f"prompt must be a prompt's name, a pair of names or None, not {prompt!r}.")


def prompts_for(bundle: Bundle, prompt: Prompt, count: int) -> list[str]:
    """Look up the prompt of each item in a row of this many."""
    if isinstance(prompt, tuple) and count == 1:
        raise ValueError(
            f"prompt={prompt!r} is for rows of several items, and X has single ones. Say which "
            f"they are, as in transform(X, prompt={prompt[0]!r})."
        )
    known = bundle.config.prompts
    prompt = bundle.config.default_prompt if prompt == "auto" else prompt
    first, other = prompt if isinstance(prompt, tuple) else (prompt, prompt)
    for name in (first, other):
        if name is not None and name not in known:
            raise ValueError(
                f"config_sentence_transformers.json has no prompt {name!r}. {hint(name, known)}"
            )
    return [known.get(name or "", "") for name in (first, *[other] * (count - 1))]


def count_unpooled(bundle: Bundle, prompt: Prompt) -> int:
    """Count the tokens at the start of a row that the pooling leaves out as the prompt's."""
    if bundle.config.pools_prompt or not any(texts := prompts_for(bundle, prompt, 2)):
        return 0
    tokenizer = TextProcessor(bundle).tokenizer
    before, after = tokenizer.frame
    counts = {
        # All the tokens of the prompt alone, but for a special one at the end.
        len(before + tokenizer.bare(tokenizer.trusted(text)) + after[:-1]) if text else 0
        for text in texts
    }
    if len(counts) > 1:
        raise UnsupportedModelError(
            f"the pooling has include_prompt=False, which needs prompts of one length, and "
            f"{prompt!r} differ. Fit with one of them; transform takes any."
        )
    return counts.pop()
