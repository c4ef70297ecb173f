"""The chat in a table's row, as the messages that chat templates take. The row has OpenAI's form or another one."""

import json
from contextlib import suppress
from typing import Any

from launcher import refusal
from launcher.recipes.tables import Row

Message = dict[str, Any]
_ALPACA = ("instruction", "input", "context", "history", "output", "response")
COLUMNS = ("messages", "conversations", "prompt", "completion", "system", "tools", *_ALPACA)
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "developer": "system"}
_EXAMPLE = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'


def chat_column(row: Row, text_field: str) -> str | None:
    """`text_field` if that holds a chat. In a table without `text`, the column that a chat begins in."""
    if text_field != "text" or row.column("text"):
        is_named = text_field.lower() in ("messages", "conversations") or isinstance(row.get(text_field), list)
        return text_field if is_named else None
    prompt = ["prompt"] if isinstance(parsed(row.get("prompt")), list) else []  # Two plain texts are a pair.
    return next((name for name in ("messages", "conversations", "instruction", *prompt) if row.column(name)), None)


def messages_of(row: Row, column: str) -> list[Message]:
    if column == "instruction":
        messages = _alpaca(row)
    elif column == "prompt":
        messages = [each | {"weight": 0} for each in _listed(row, column)]
        messages += _listed(row, "completion") if row.get("completion") else []
    else:
        messages = _listed(row, column)
    if row.get("system") and all(message["role"] != "system" for message in messages):
        messages.insert(0, {"role": "system", "content": row.text("system", "text_field")})
    return messages


def is_answer(message: Message) -> bool:
    """Whether it is to be learnt."""
    is_said = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(is_said) and message.get("weight", 1) != 0


def parsed(value: Any) -> Any:
    """A CSV file has its lists as JSON, and OpenAI's form the arguments of a tool call."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _alpaca(row: Row) -> list[Message]:
    def joined(*names: str) -> str:
        return "\n\n".join(row.text(name, "text_field") for name in names if row.get(name) not in (None, ""))

    row.require("instruction", "text_field")
    turns = parsed(row.get("history")) or []
    if not (isinstance(turns, list) and all(isinstance(t, list) and [*map(type, t)] == [str, str] for t in turns)):
        raise refusal(row.where, "Its history is not a list of turns.", 'Write it as [["question", "answer"]].')
    turns = [*turns, (joined("instruction", "input", "context"), joined("output") or joined("response"))]
    return [{"role": ("user", "assistant")[n], "content": text} for turn in turns for n, text in enumerate(turn)]


def _listed(row: Row, column: str) -> list[Message]:
    value = parsed(row.require(column, "text_field"))
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        messages = [
            {_SHAREGPT_KEYS.get(key.lower(), key.lower()): each for key, each in message.items() if each is not None}
            for message in value
        ]
        if all(isinstance(m.get("role"), str) and ("content" in m or "tool_calls" in m) for m in messages):
            for message in messages:
                role = message["role"].strip().lower()
                message.update(role=_ROLES.get(role, role), content=_text(message, row))
                if role == "function_call":  # ShareGPT's form
                    call = {"type": "function", "function": parsed(message["content"])}
                    message.update(role="assistant", content="", tool_calls=[call])
            return messages
    why = f"Its column {column!r} is not a list of messages, each with a role and a content: {value!r:.60}"
    raise refusal(row.where, why, f"Write it as JSON, with double quotes: {_EXAMPLE}")


def _text(message: Message, row: Row) -> str:
    """Given a list of parts, most templates print it as Python does, or print nothing."""
    content = message.get("content", "")
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        return "".join(part["text"] for part in content)
    if message["role"] == "tool":
        return json.dumps(content, ensure_ascii=False)
    why = f"The content of a message is not only text: {content!r:.80}"
    raise refusal(row.where, why, "Give each content as a string. Images and sound cannot be learnt.")
