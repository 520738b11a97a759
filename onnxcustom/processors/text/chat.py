"""A language model's rows as people hold them (OpenAI, ShareGPT, TRL), in one normal form."""

from __future__ import annotations

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any

import numpy as np

from onnxcustom.data.containers import unwrapped
from onnxcustom.data.frames import column_names, is_by_name, is_missing
from onnxcustom.data.nested import SEQUENCES, as_rows
from onnxcustom.messages import brief, few

Message = dict[str, Any]
ASSISTANT = "assistant"
USUAL_ROLES = ("system", "user", ASSISTANT, "tool")
REASONING = ("reasoning_content", "thinking", "reasoning")
"""The keys under which data and templates keep reasoning. The normal form has the first."""
_FORMS = ("messages", "conversations", "prompt", "text")
"""The keys that tell a row's form. Of several, the first counts."""
_KEYS = (*_FORMS, "completion", "system", "tools", "functions", "chat_template_kwargs")
_ROLES = {
    "human": "user",
    "gpt": ASSISTANT,
    "chatgpt": ASSISTANT,
    "bot": ASSISTANT,
    "model": ASSISTANT,
    "function_call": ASSISTANT,
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Chat:
    """Messages as templates take them. Each has its "role", and a string as its "content"."""

    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)
    """What else the template is given: the tools, and the row's ``chat_template_kwargs``."""
    prompt_length: int | None = None
    """How many of the messages are only the prompt, if the row says so."""

    def answered(self, completion: Any) -> Chat:
        """Return the chat with a text, a message or several, which alone are learned."""
        if isinstance(completion := _plain(completion), str):
            completion = {"role": ASSISTANT, "content": completion}
        more = _read_messages([completion] if isinstance(completion, dict) else completion)
        return replace(self, messages=self.messages + more, prompt_length=len(self.messages))


@dataclass(frozen=True)
class Prompt:
    """A string that is not learned, and the one that is learned after it."""

    text: str
    completion: str | None = None


Row = str | list[int] | Prompt | Chat


def read_row(row: Any) -> Row:
    """Return a row of any supported form in the normal form, or raise a ValueError."""
    if isinstance(row, str):
        return row
    if isinstance(row, Mapping):
        return _read_record(_plain({key: row[key] for key in _KEYS if key in row}), list(row))
    if not isinstance(row, SEQUENCES):
        if is_missing(row):
            raise ValueError("the text is missing. Drop the row, or fill it in with ''.")
        raise ValueError(f"{_shown(row)} is neither a text nor a conversation.")
    if any(isinstance(item, Mapping) for item in row[:1]):
        return Chat(_read_messages(_plain(row)))
    ids = np.asarray(row if all(map(np.isscalar, row)) else "")
    if ids.dtype.kind not in "iubf" or ((ids % 1 != 0) | (ids < 0) | (ids >= 2**31)).any():
        raise ValueError(
            f"{_shown(row)} has to be a list of messages, or of whole numbers, none negative."
        )
    return list(ids.astype(int).tolist())


def check_answered(row: Row) -> None:
    """Raise for a row that is only a prompt, and so has nothing to learn from."""
    if isinstance(row, Prompt) and row.completion is None:
        raise ValueError(
            "it has a 'prompt', but no 'completion'. Put the answer under that key, or in y."
        )
    if isinstance(row, Chat):
        roles = [message["role"] for message in row.messages[row.prompt_length or 0 :]]
        if ASSISTANT not in roles:
            raise ValueError(
                f"it has no message with the role {ASSISTANT!r} to learn from. Add the answer, to "
                "the conversation, as its 'completion' or as y."
            )


def with_completion(row: Row, completion: Any) -> Row:
    """Return a prompt of text or of messages with the answer to it."""
    if not isinstance(completion, (Mapping, *SEQUENCES)):
        completion = read_row(completion)
    if isinstance(row, Chat):
        if row.prompt_length not in (None, len(row.messages)):
            raise ValueError("it has a completion already, so y has to be None.")
        return row.answered(completion)
    if isinstance(row, Prompt) and row.completion is not None:
        raise ValueError("it has a completion already, so y has to be None.")
    text = row.text if isinstance(row, Prompt) else str(row)
    if isinstance(completion, str):
        return Prompt(text, completion)
    return Chat([{"role": "user", "content": text}]).answered(completion)


def as_records(X: Any) -> Any:
    """Return a table with the columns of chats, or a list of its rows, as plain dicts.

    Any other X stays as it is, and so does a frame of one column: checkpoints know it so.
    """
    if isinstance(X := unwrapped(X), list | tuple):
        if not any(isinstance(row, Mapping) and not is_message(row) for row in X):
            return X
        return [{"messages": row} if isinstance(row, list) else row for row in map(_plain, X)]
    names = list(X) if isinstance(X, Mapping) else column_names(X) or []
    if not any(name in _FORMS for name in names) or (len(names) == 1 and not is_by_name(X)):
        return X
    columns = {name: X[name] for name in _KEYS if name in names}
    if isinstance(X, Mapping) and not all(map(_is_column, columns.values())):
        return X  # it is one row
    rows = zip(*map(as_rows, columns.values()), strict=True)
    return [_plain(dict(zip(columns, row))) for row in rows]


def is_message(item: Any) -> bool:
    return isinstance(item, Mapping) and isinstance(item.get("role") or item.get("from"), str)


def _is_column(cells: Any) -> bool:
    return isinstance(cells, SEQUENCES) and not any(map(is_message, cells[:1]))


def list_rows(X: Any, name: str) -> list[Any]:
    """List the rows of an argument, as they are."""
    X = as_records(X)
    is_rows = isinstance(X, list | tuple) or (hasattr(X, "__array__") and np.ndim(X) > 0)
    if not is_rows or not (rows := as_rows(X)) or (is_message(rows[0]) and name != "y"):
        raise ValueError(
            f"{name} has to be a list of texts, or of conversations that are each a list of "
            "messages. Put a single one in a list."
        )
    if getattr(X, "shape", ())[1:] == (1,) and not is_message(rows[0][0]):
        return [row[0] for row in rows]
    if (names := column_names(X)) and not all(
        isinstance(x, Number) or is_message(x) for x in rows[0]
    ):
        raise ValueError(f"{name} has the columns {few(names)}, but none of {few(_FORMS)}.")
    return rows


def _plain(value: Any) -> Any:
    """Return a value as JSON would hold it, without the keys that Arrow has filled with None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        items = ((key, _plain(item)) for key, item in value.items())
        return {key: x for key, x in items if isinstance(x, list | dict) or not is_missing(x)}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _read_record(row: dict[str, Any], keys: list[Any]) -> Row:
    if (form := next((key for key in _FORMS if key in row), None)) is None:
        raise ValueError(f"it has the keys {few(keys)}, but no value for any of {few(_FORMS)}.")
    given, completion = row[form], row.get("completion")
    if form == "text":
        if completion:
            raise ValueError(
                "it has a 'completion' beside its 'text', which is learned whole. To learn the "
                "completion after the text, call that 'prompt'; or else drop the completion."
            )
        if not isinstance(given, str):
            raise ValueError(f"its 'text' is {_shown(given)}, which is not a string.")
        return given
    variables = _read_variables(row)
    if form == "prompt" and isinstance(given, str):
        if isinstance(completion, str | None) and not (variables or row.get("system")):
            return Prompt(given, completion)
        given = [{"role": "user", "content": given}]
    messages = _read_messages(_parsed(given, f"its {form!r}"))
    if row.get("system") and messages[0]["role"] != "system":
        messages.insert(0, _read_message({"role": "system", "content": row["system"]}))
    chat = Chat(messages, variables, len(messages) if form == "prompt" else None)
    if completion is None:
        return chat
    answered = chat.answered(completion)
    if form == "prompt" or messages[-1]["role"] != ASSISTANT:
        return answered
    if completion and (more := answered.messages[len(messages) :]) != messages[-len(more) :]:
        raise ValueError(
            f"its {form!r} end in one answer, and its 'completion' is another. Drop one of them."
        )
    return chat  # some datasets hold each row in both forms


def _read_variables(row: dict[str, Any]) -> dict[str, Any]:
    variables = _parsed(row.get("chat_template_kwargs") or {}, "its 'chat_template_kwargs'")
    if not isinstance(variables, dict) or {"messages", "add_generation_prompt"} & variables.keys():
        raise ValueError(
            f"its 'chat_template_kwargs' are {_shown(variables)}, but have to be a dict of "
            "variables other than 'messages' and 'add_generation_prompt'."
        )
    tools = _parsed(row.get("tools") or row.get("functions") or [], "its 'tools'")
    if not isinstance(tools, list):
        raise ValueError(f"its 'tools' are {_shown(tools)}, but have to be a list.")
    return variables | {"tools": [_read_function(x, "tool") for x in tools]} if tools else variables


def _read_function(given: Any, noun: str) -> dict[str, Any]:
    """Return a tool or a call as OpenAI wraps it. ShareGPT has the function alone."""
    if isinstance(given := _parsed(given, f"a {noun}"), dict):
        if "function" not in given:
            outer = {key: given[key] for key in ("type", "id") if key in given}
            inner = {key: value for key, value in given.items() if key not in outer}
            given = {"type": "function", **outer, "function": inner}
        if isinstance(given["function"], dict) and isinstance(given["function"].get("name"), str):
            return given
    raise ValueError(f"the {noun} {_shown(given)} has no function with a 'name'.")


def _read_messages(messages: Any) -> list[Message]:
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"{_shown(messages)} is no list of messages.")
    return [_read_message(message) for message in messages]


def _read_message(given: Any) -> Message:
    if not is_message(given):
        raise ValueError(
            f"the message {_shown(given)} has to be a dict with 'role' and 'content', or with "
            "'from' and 'value'."
        )
    rest = dict(given)
    role = rest.pop("role", None) or rest.pop("from")
    content = rest.pop("content") if "content" in rest else rest.pop("value", None)
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    if role == "function_call":
        content, calls = "", content
    role = _read_role(role)
    reasoning = next(filter(None, [rest.pop(key, None) for key in REASONING]), None)
    if content is None and not (calls or reasoning):
        raise ValueError(f"the text of the message {_shown(given)} is missing.")
    if rest.get("weight", 1) not in (0, 1):
        raise ValueError(
            f"a message has the weight {rest['weight']!r}, but it has to be 0 or 1. To weigh whole "
            "rows, pass sample_weight."
        )
    message = {"role": role, "content": _read_content("" if content is None else content)} | rest
    if reasoning:
        message[REASONING[0]] = _read_content(reasoning)
    if calls := _parsed(calls or [], "a tool call"):
        message["tool_calls"] = [*map(_read_call, calls if isinstance(calls, list) else [calls])]
    return message


def _read_role(role: str) -> str:
    if (usual := _ROLES.get(role.lower(), role.lower())) in USUAL_ROLES:
        return usual
    # Some templates have a role "tools" beside "tool".
    if near := difflib.get_close_matches(usual, USUAL_ROLES[:3], n=1, cutoff=0.75):
        raise ValueError(f"a message has the role {role!r}. Spell it {near[0]!r}.")
    return role


def _read_content(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(f"the content {_shown(content)} is neither a string nor a list of parts.")
    texts = []
    for part in content:
        if isinstance(part, dict) and (kind := part.get("type", "text")) not in _TEXT_PARTS:
            raise ValueError(f"a message has a part of the type {kind!r}, but only text is read.")
        if not isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
            raise ValueError(f"the part {_shown(part)} of a message has no 'text'.")
        texts.append(text)
    return "".join(texts)


def _read_call(given: Any) -> dict[str, Any]:
    """Return a call with its arguments as a dict, which is what templates take."""
    function = (call := _read_function(given, "tool call"))["function"]
    whose = f"the arguments of {function['name']!r}"
    arguments = _parsed(function.get("arguments", function.get("parameters")) or {}, whose)
    return call | {"function": function | {"arguments": arguments}}


def _parsed(value: Any, what: str) -> Any:
    """Parse a value, if it is held as a string of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{what} cannot be read as JSON: {_shown(value)}.") from error


def _shown(value: Any) -> str:
    return brief(repr(value), 60)
