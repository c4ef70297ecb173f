"""Chats as tokens, through the tokenizer's chat template. Only the assistant's turns are learnt."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from os.path import commonprefix
from typing import Any

import numpy as np

from launcher import refusal
from launcher.recipes import corpus
from launcher.recipes.pairs import TokenPair, marked
from launcher.recipes.sources import Source
from launcher.recipes.tables import Row

Message = dict[str, Any]
_PLACEHOLDER = "Zq0Answer0qZ"
_EXAMPLE = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'


@dataclass(frozen=True)
class Rendered:
    """A chat's text up to the end of an answer. `answers` has the ranges of characters that are learnt."""

    text: str
    answers: list[tuple[int, int]] = field(default_factory=list)


class Template:
    """Finds the answers in what any chat template renders. Most have no tags that mark them."""

    def __init__(self, tokenizer: Any, model: str) -> None:
        if not tokenizer.chat_template:
            why = f"The data are chats, and the tokenizer of {model} has no chat template."
            fix = "Use a chat model, often named Instruct, or put a chat_template.jinja in the model's folder."
            raise refusal(f"recipe.model={model}", why, fix)
        self._tokenizer = tokenizer
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PLACEHOLDER}]
        tail = self._render(chat, Row({}, f"recipe.model={model}")).partition(_PLACEHOLDER)[2]
        tokens = tokenizer.encode(tail.strip(), add_special_tokens=False)
        added = (each for each in tokens if each in tokenizer.added_tokens_decoder or len(tokens) == 1)
        ends = [each for each in added if (text := tokenizer.decode([each]).strip()) and text in tail]
        # Without an end of turn, a model could not stop. It then learns the tokenizer's end token after each answer.
        self._has_end, self.end = bool(ends), ends[0] if ends else tokenizer.eos_token_id
        if self.end is None or not tokenizer.is_fast:
            why = "Chats need a token that ends an answer, and a fast tokenizer, with a tokenizer.json."
            raise refusal(f"recipe.model={model}", why, "Use another model, or save its tokenizer with those.")
        self._end_text = tokenizer.decode([self.end]).strip()

    def examples(self, messages: list[Message], row: Row) -> list[Rendered]:
        """Each answer is learnt after the prompt that a user of the model would give.

        Mostly, that is one text for the whole chat. A template that rewrites earlier turns needs several.
        """
        examples: list[Rendered] = []
        for turn in reversed(range(1, len(messages))):
            if _is_answer(messages[turn]):
                text, start = self._answer(messages[:turn], messages[turn], row)
                if not (examples and examples[0].text.startswith(text)):
                    examples.insert(0, Rendered(row.checked(text)))
                examples[0].answers.append((start, len(text)))
        return examples

    def prompt(self, messages: list[Message], row: Row) -> str:
        return self._render(messages, row, add_generation_prompt=True)

    def _answer(self, before: list[Message], answer: Message, row: Row) -> tuple[str, int]:
        """The text up to the answer's end token, and where the answer starts in it."""
        prompt, text = self.prompt(before, row), self._render([*before, answer], row)
        start = len(prompt)
        if not text.startswith(prompt):
            other = self._render([*before, {"role": "assistant", "content": _PLACEHOLDER}], row)
            header = commonprefix([text, other.partition(_PLACEHOLDER)[0]])  # noqa: RUF071  # These are no paths.
            if prompt.startswith(header):  # The prompt also begins the answer, as with <think>.
                start = len(header)
            else:  # The turns before differ, as when only the last one gets the system's message.
                text = prompt + text[len(header if prompt[-1:].isspace() else header.rstrip()) :]
        if not self._has_end:
            return text.rstrip() + self._end_text, start
        end = text.rfind(self._end_text, start)
        return text.rstrip() if end < 0 else text[: end + len(self._end_text)], start  # A tool call may end otherwise.

    def _render(self, messages: list[Message], row: Row, **options: bool) -> str:
        try:
            tools = _parsed(row.get("tools")) or None
            template = _with_fixed_date(self._tokenizer.get_chat_template(tools=tools))
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, tokenize=False, **options
            )
        except Exception as error:  # A template is a program, and may raise anything.
            why = f"The chat template does not take this chat: {error}"
            raise refusal(row.where, why, "Change the chat, or use another model.") from None


@cache
def _with_fixed_date(template: str) -> str:
    """Some templates write today's date, but all nodes and each resume must get the same tokens."""
    call = r"""strftime_now\((['"])(.*?)\1\)"""
    return re.sub(call, lambda found: repr(datetime(2025, 1, 1).strftime(found[2])), template)


def encode_chats(source: Source, column: str, tokenizer: Any, template: Template, context: int) -> Iterator[TokenPair]:
    """The last answer within `context` tokens is the target, and all before it is the input."""
    is_test = source.split == "test"
    chats = (each for row in source.rows(column, "tools") for each in _rendered(row, column, template, is_test))
    for batch in corpus.in_batches(chats, lambda chat: len(chat.text)):
        texts = [chat.text for chat in batch]
        encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for chat, ids, offsets in zip(batch, encoded["input_ids"], encoded["offset_mapping"], strict=True):
            # `predict` answers the last question, so test data keep their end.
            kept = slice(-context, None) if is_test else slice(context)
            tokens, (starts, ends) = np.array(ids[kept], int), np.array(offsets[kept]).reshape(-1, 2).T
            is_learnt, target = np.zeros(len(tokens), bool), range(0)
            for start, end in sorted(chat.answers):
                if len(places := 1 + np.flatnonzero((ends[1:] > start) & (starts[1:] < end))):
                    is_learnt[places], target = True, range(places[0], places[-1] + 1)
            if target:
                inputs = np.where(is_learnt, marked(tokens), tokens)[: target.start]
                yield inputs.tolist(), tokens[target].tolist()
            else:
                yield tokens.tolist() if is_test else [], []


def _rendered(row: Row, column: str, template: Template, is_test: bool) -> list[Rendered]:
    messages = _messages(row, column)
    if is_test and messages and not _is_answer(messages[-1]):
        question = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        return [Rendered(row.checked(template.prompt(question, row)))]
    if examples := template.examples(messages, row):
        return examples[-1:] if is_test else examples
    roles = ", ".join(dict.fromkeys(message["role"] for message in messages)) or "none"
    why = (
        f"The chat has no answer: no message with the role assistant and a content follows another. Its roles: {roles}."
    )
    raise refusal(row.where, why, "Add the assistant's answer, or remove the chat.")


def _messages(row: Row, column: str) -> list[Message]:
    value = _parsed(row.require(column, "text_field"))
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        # In Parquet, each message has the keys of all others too, as None.
        messages = [{key.lower(): each for key, each in message.items() if each is not None} for message in value]
        if all(isinstance(m.get("role"), str) and ("content" in m or "tool_calls" in m) for m in messages):
            return [{"content": ""} | message | {"role": message["role"].strip().lower()} for message in messages]
    why = f"Its column {column!r} is not a list of messages, each with a role and a content."
    raise refusal(row.where, why, f"Write it as {_EXAMPLE}.")


def _is_answer(message: Message) -> bool:
    content = message["content"]
    has_content = content.strip() if isinstance(content, str) else content not in ([], {})
    return message["role"] == "assistant" and bool(has_content or message.get("tool_calls"))


def _parsed(value: Any) -> Any:
    """A CSV file has its lists as JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value
