"""Conversations as one text, by a model's chat template, and where the assistant speaks in it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.nested import check_text
from onnxcustom.messages import brief

Conversation = Sequence[Mapping[str, Any]]
ASSISTANT = "assistant"


def read_conversation(row: Any, number: int, name: str) -> Conversation:
    for message in row:
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise ValueError(
                f"row {number} of {name} has the message {brief(repr(message), 60)}, but each has "
                "to be a dict with 'role' and 'content'."
            )
        check_text(message["content"], number, name)
    return [dict(message) for message in row]


class ChatTemplate:
    """A model's template is a stranger's program, so it runs in Jinja's sandbox."""

    def __init__(self, bundle: Bundle, end_tokens: Sequence[str]) -> None:
        self._render, self._end_tokens = _compiled(_template_of(bundle)), end_tokens
        self._tokens = bundle.config.special_tokens

    def text(self, messages: Conversation, *, to_answer: bool = False) -> str:
        """Render the conversation; `to_answer`, with the opening of the assistant's turn."""
        return self._render(messages=messages, add_generation_prompt=to_answer, **self._tokens)

    def answers(
        self, messages: Conversation, text: str, first: int = 0
    ) -> Iterator[tuple[int, int]]:
        """Find where the assistant's turns lie in the `text`, from message `first` on."""
        turns = [i for i, message in enumerate(messages) if message["role"] == ASSISTANT]
        return (self._span(messages[: i + 1], text) for i in turns if i >= first)

    def _span(self, messages: Conversation, text: str) -> tuple[int, int]:
        """Find an answer: from the end of the model's prompt, through the end token."""
        *earlier, last = messages
        content = last["content"].strip()
        if earlier:
            start = shared(self.text(earlier, to_answer=True), text)
            heard = earlier[-1]["content"].strip()
            is_found = start >= len(self.text(earlier).rstrip()) or heard in text[:start]
        else:
            is_found = (start := text.find(content)) >= 0
        through = self.text(messages)
        is_prefix = text.startswith(through)
        stop = len(through) if is_prefix else len(text)
        spoken = text.find(content, start, stop)
        after = start if spoken < 0 else spoken + len(content)
        ends = [i + len(end) for end in self._end_tokens if (i := text.find(end, after, stop)) >= 0]
        if not is_found or not (ends or is_prefix):
            raise ValueError(
                "the chat template rewrites earlier turns, so the assistant's cannot be found. "
                "Give each turn as a row: what precedes it in X, and the answer in y."
            )
        return start, min(ends, default=stop)


def shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Count how many characters, or tokens, two texts begin with alike."""
    if first == second[: len(first)]:
        return len(first)
    differences = (i for i, (a, b) in enumerate(zip(first, second)) if a != b)
    return next(differences, min(len(first), len(second)))


def _template_of(bundle: Bundle) -> str:
    if (template := bundle.config.chat_template) is None:
        raise ValueError(
            "X holds conversations, but the model came with no chat template. Put a "
            "chat_template.jinja beside its tokenizer.json, or pass prompts as strings."
        )
    return template


def _compiled(template: str) -> Callable[..., str]:
    """Compile a template with the options, functions and tags that transformers gives it."""
    try:
        from jinja2 import TemplateError, ext, sandbox
    except ImportError as error:
        raise ImportError("Conversations need Jinja: pip install 'onnxcustom[text]'.") from error

    class Generation(ext.Extension):
        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Generation]
    )
    environment.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    environment.globals |= {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
    try:
        compiled = environment.from_string(template)
    except TemplateError as error:
        raise ValueError(f"the chat template cannot be read: {brief(str(error))}") from error

    def render(**variables: Any) -> str:
        try:
            return compiled.render(tools=None, documents=None, **variables)
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template fails: {brief(str(error))}") from error

    return render
