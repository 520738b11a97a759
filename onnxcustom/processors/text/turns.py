"""A conversation as sequences of tokens, in which each answer follows the very prompt it gets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from onnxcustom.processors.text.chat import ASSISTANT, REASONING, Chat
from onnxcustom.processors.text.template import ChatTemplate

Tokenize = Callable[[str], list[int]]


@dataclass
class Example:
    """One sequence, and whether each of its tokens is learned."""

    ids: list[int] = field(default_factory=list)
    is_learned: list[bool] = field(default_factory=list)

    def extend(self, prompt: list[int], answer: list[int]) -> Example:
        self.ids += prompt + answer
        self.is_learned += [False] * len(prompt) + [True] * len(answer)
        return self


def answer_ids(prompt: list[int], both: list[int]) -> list[int] | None:
    """Return what follows a prompt in the ids of it and its answer; None if a token spans both.

    The two are tokenized together, so that the answer does not start as a new text would; but
    never at the price of the prompt's last token, which is what generation goes on from.
    """
    return both[len(prompt) :] if both[: len(prompt)] == prompt and both != prompt else None


def split_chat(
    given: Chat, template: ChatTemplate, tokenize: Tokenize, limit: int | None
) -> list[Example]:
    """Put each turn into a sequence that its prompt goes on from, or else into a new one."""
    numbered = list(enumerate(given.messages))[given.prompt_length or 0 :]
    turns = {i: message for i, message in numbered if message["role"] == ASSISTANT}
    chat, examples = template.prepare(given), list[Example]()
    may_shrink = any(REASONING[0] in m or "</think>" in m["content"] for m in chat.messages)
    open_ended: list[tuple[str, Example]] = []
    for index in (i for i, message in turns.items() if message.get("weight", 1)):
        prompt = template.prompt(chat, index)
        try:
            answer = template.answer(chat, index, prompt)
        except ValueError as error:
            raise ValueError(f"message {index} cannot be learned: {error}") from error
        place = next((i for i, (text, _) in enumerate(open_ended) if prompt.startswith(text)), None)
        before, example = ("", Example()) if place is None else open_ended.pop(place)
        # Only what follows the last end token is tokenized, which keeps a long chat linear.
        end = next((stop for stop in template.stops if before.endswith(stop)), "")
        rest, known = prompt[len(before) - len(end) :], example.ids[-1:]
        if (ids := tokenize(rest))[: len(known)] != known:
            rest, known = prompt, example.ids
            if (ids := tokenize(rest))[: len(known)] != known:
                example, known = Example(), []
        if not example.ids:
            examples.append(example)
        if (own := answer_ids(ids, tokenize(rest + answer))) is not None and ids:
            open_ended.append((prompt + answer, example))
        start = len(example.ids) + len(ids) - len(known)
        example.extend(
            ids[len(known) :] if ids else tokenize(template.stops[0]), own or tokenize(answer)
        )
        if limit and start >= limit and not may_shrink:
            break
    return examples
