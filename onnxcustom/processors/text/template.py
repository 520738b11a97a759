"""What a chat template makes of a turn: the prompt that a server gives, and the answer to it."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from onnxcustom.bundle.config import Config
from onnxcustom.processors.text.chat import ASSISTANT, REASONING, USUAL_ROLES, Chat, Message
from onnxcustom.processors.text.escaping import NONCE, Escaper, any_of
from onnxcustom.processors.text.jinja import compile_template

_MARK = f"{NONCE}m"
_OPEN, _CLOSE = "<think>", "</think>"
_THOUGHT = re.compile(rf"(\s*{_OPEN})(.*?)({_CLOSE})(.*)", re.DOTALL)
_NOT_FOUND = (
    "the chat template does not write it after the prompt that it makes of the messages before. "
    "If it has reasoning, switch that on in the row's 'chat_template_kwargs'."
)


class ChatTemplate:
    """Renders chats that `prepare` has escaped. `ends` are the tokens that end a text."""

    def __init__(self, config: Config, escaper: Escaper, ends: Sequence[str]) -> None:
        if (source := config.chat_template) is None:
            raise ValueError(
                "it is a conversation, but the model came with no chat template. Put a "
                "chat_template.jinja beside its tokenizer.json, or pass prompts as strings."
            )
        self._plain, self._knows_think = compile_template(source), _CLOSE in source
        own = config.tool_template_file or config.tool_template
        self._with_tools = compile_template(own) if own else self._plain
        self._source = source + (own or "")
        self._tokens, self._escaper, self._ends = config.special_tokens, escaper, list(ends)

    def _render(self, chat: Chat, messages: list[Message], *, to_answer: bool = False) -> str:
        render = self._with_tools if "tools" in chat.variables else self._plain
        variables = self._tokens | chat.variables
        try:
            return render(messages=messages, add_generation_prompt=to_answer, **variables)
        except ValueError:
            with suppress(ValueError):  # a few templates take arguments as OpenAI writes them
                messages = [*map(_with_json_arguments, messages)]
                return render(messages=messages, add_generation_prompt=to_answer, **variables)
            raise

    def _probe(self, *following: Message, **answer: str) -> str:
        """Render an answer with a mark in it, and return what follows the mark."""
        messages = [{"role": "user", "content": "?"}, {"role": ASSISTANT, "content": "."} | answer]
        with suppress(ValueError):
            return self._render(Chat(messages), [*messages, *following]).partition(_MARK)[2]
        return ""

    @cached_property
    def stops(self) -> list[str]:
        """The tokens that end a turn. The template's own is one, if it writes none of the ends."""
        after = self._escaper.special.findall(self._probe(content=_MARK))
        return self._ends if set(after) & set(self._ends) else self._ends + after[:1]

    @cached_property
    def _stop(self) -> re.Pattern[str]:
        return any_of(self.stops)

    @cached_property
    def _reads_reasoning(self) -> bool:
        return bool(self._probe(**dict.fromkeys(REASONING, _MARK)))

    def prepare(self, chat: Chat) -> Chat:
        """Escape a chat, and put its reasoning where the template looks for it."""
        for role in (message["role"] for message in chat.messages):
            if role not in USUAL_ROLES and not re.search(
                f"['\"]{re.escape(role)}['\"]", self._source
            ):
                raise ValueError(
                    f"the chat template does not know the role {role!r}. Give its messages one of "
                    f"{list(USUAL_ROLES)}."
                )
        messages = [self._prepare(message) for message in chat.messages]
        return replace(chat, messages=messages, variables=self._escaper.escape(chat.variables))

    def _prepare(self, given: Message) -> Message:
        escape = self._escaper.escape
        message: Message = escape({key: x for key, x in given.items() if key != "weight"})
        if message["role"] != ASSISTANT:
            return message
        content, reasoning = message["content"], message.get(REASONING[0])
        if reasoning is None and (inline := _THOUGHT.fullmatch(given["content"])):
            reasoning, content = escape(inline[2]), escape(inline[4])
            if not self._reads_reasoning:  # the tags are the model's tokens, even if special
                return message | {"content": inline[1] + reasoning + inline[3] + content}
            reasoning, content = reasoning.strip("\n"), content.lstrip("\n")
        if reasoning and self._knows_think and not self._reads_reasoning:
            del message[REASONING[0]]
            return message | {"content": f"{_OPEN}\n{reasoning}\n{_CLOSE}\n\n{content}"}
        return (
            message | {"content": content} | dict.fromkeys(REASONING * bool(reasoning), reasoning)
        )

    def prompt(self, chat: Chat, length: int) -> str:
        """Render so many messages, and the opening of the assistant's turn."""
        if not length:  # many templates cannot render no message
            opening = self._render(chat, [{"role": ASSISTANT, "content": _MARK}])
            opening = opening.partition(_MARK)[0]
            return opening[: shared(opening, self._render(chat, chat.messages[:1]))]
        prompt = self._render(chat, chat.messages[:length], to_answer=True)
        for message in chat.messages[:length]:
            if message["role"] not in USUAL_ROLES and message["content"].strip() not in prompt:
                raise ValueError(
                    f"the chat template drops messages with the role {message['role']!r}. Give "
                    f"them one of {list(USUAL_ROLES)}."
                )
        return prompt

    def answer(self, chat: Chat, index: int, prompt: str) -> str:
        """Render a message as the model would write it after its `prompt`, through its end."""
        message = chat.messages[index]
        answer, content = self._answer(chat, index, prompt, message), message["content"]
        if content.strip() in answer and not message.keys() & {"tool_calls", *REASONING}:
            return answer
        if (lost := self._find_lost(chat, index, prompt, message)) is None:
            return answer
        if _CLOSE in content:  # DeepSeek's template cuts at this tag, even in the last turn
            hidden = message | {"content": content.replace(_CLOSE, f"{NONCE}c")}
            if self._find_lost(chat, index, prompt, hidden) is None:
                return self._answer(chat, index, prompt, hidden)
        raise ValueError(
            f"the chat template drops its {lost}, which would not be learned. Take that out, give "
            "it a message of its own or put it in the content; or use a template that writes it."
        )

    def _answer(self, chat: Chat, index: int, prompt: str, message: Message) -> str:
        whole = self._render(chat, [*chat.messages[:index], message]).replace(f"{NONCE}c", _CLOSE)
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        else:
            answer = self._align(chat, index, message)
        if stop := self._stop.search(answer):
            return answer[: stop.end()]
        # GLM ends a turn with the token that opens the next.
        following = {"role": "tool" if "tool_calls" in message else "user", "content": _MARK}
        stop = self._stop.search(self._probe(following, content=_MARK).partition(_MARK)[0])
        return answer + (stop[0] if stop else self.stops[0])

    def _align(self, chat: Chat, index: int, message: Message) -> str:
        """Find an answer whose prompt is rewritten, by what follows the message before it."""
        if not index:
            raise ValueError(_NOT_FOUND)
        *earlier, last = chat.messages[:index]
        earlier.append(last | {"content": last["content"] + _MARK})

        def after_mark(*more: Message) -> str:
            text = self._render(chat, [*earlier, *more], to_answer=not more)
            if _MARK not in text:
                raise ValueError(_NOT_FOUND)
            return text.partition(_MARK)[2].replace(f"{NONCE}c", _CLOSE)

        prompt, whole = after_mark(), after_mark(message)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        if whole.startswith(prompt.rstrip()):
            return whole[len(prompt.rstrip()) :].lstrip()
        opening = after_mark({"role": ASSISTANT, "content": _MARK}).partition(_MARK)[0].rstrip()
        if not (prompt.startswith(opening) and whole.startswith(opening)):
            raise ValueError(_NOT_FOUND)
        # The prompt goes on into the answer, as with an opening <think>.
        begun, answer = prompt[len(opening) :].strip(), whole[len(opening) :].lstrip()
        if answer.startswith(begun):
            answer = answer[len(begun) :]
            return answer.lstrip() if prompt[-1].isspace() else answer
        if answer.startswith(begun.split()[0]):
            raise ValueError(_NOT_FOUND)
        return f"\n{_CLOSE}\n\n{answer}" if begun == _OPEN and _CLOSE not in answer else answer

    def _find_lost(self, chat: Chat, index: int, prompt: str, message: Message) -> str | None:
        """Name a part of a message that its answer lacks, by rendering it with a mark in each."""
        names: dict[str, str] = {}

        def mark(name: str) -> str:
            names[own := f"{NONCE}{len(names)}p"] = name
            return own

        def marked(text: str, name: str) -> str:
            pieces = re.split(r"(\s*</?think>\s*)", text)
            pieces[::2] = [x.strip() and mark(name) + x + mark(name) for x in pieces[::2]]
            return "".join(pieces)

        def marked_call(call: dict[str, Any]) -> dict[str, Any]:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            marked_name = name + mark(f"call of {name!r}")
            if arguments and isinstance(arguments, dict):
                arguments = arguments | {"_": mark(f"arguments for {name!r}")}
            changed = {"name": marked_name, "arguments": arguments}
            return call | {"function": call["function"] | changed}

        message = message | {"content": marked(message["content"], "content")}
        if REASONING[0] in message:
            message |= dict.fromkeys(REASONING, marked(message[REASONING[0]], "reasoning"))
        if "tool_calls" in message:
            message["tool_calls"] = [*map(marked_call, message["tool_calls"])]
        answer = self._answer(chat, index, prompt, message)
        return next((name for own, name in names.items() if own not in answer), None)


def shared(first: str, second: str) -> int:
    """Count how many characters two texts begin with alike."""
    differences = (i for i, (a, b) in enumerate(zip(first, second)) if a != b)
    return next(differences, min(len(first), len(second)))


def _with_json_arguments(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message
