"""Chats as tokens, through the tokenizer's chat template. Only the assistant's turns are learnt."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, cached_property
from operator import itemgetter
from os.path import commonprefix
from typing import Any

from launcher import refusal
from launcher.recipes import corpus
from launcher.recipes.messages import COLUMNS, Message, is_answer, messages_of, parsed
from launcher.recipes.pairs import TokenPair, marked
from launcher.recipes.sources import Source
from launcher.recipes.tables import Row

_PLACEHOLDER = "Zq0Answer0qZ"
_CONTENT = re.compile(r"Zq(\d+)contentqZ")
_MAX_OUTLINES = 4096


@dataclass(frozen=True)
class Rendered:
    """A chat's text up to the end of an answer. `answers` has the ranges of characters that are learnt, in order."""

    text: str
    answers: list[tuple[int, int]] = field(default_factory=list)

    def filled(self, messages: list[Message]) -> "Rendered":
        """Of an outline: with each message's content in place of its mark."""
        text, edges, start = "", [], 0
        for stop in (edge for answer in self.answers for edge in answer):
            text += _CONTENT.sub(lambda found: messages[int(found[1])]["content"], self.text[start:stop])
            edges.append(len(text))
            start = stop
        return Rendered(text, list(zip(edges[::2], edges[1::2], strict=True)))


class Template:
    """Finds the answers in what any chat template renders. Most have no tags that mark them."""

    def __init__(self, tokenizer: Any, model: str) -> None:
        if not tokenizer.chat_template:
            why = f"The data are chats, and the tokenizer of {model} has no chat template."
            fix = "Use a chat model, often named Instruct, or put a chat_template.jinja in the model's folder."
            fix += " For two columns of plain text, set recipe.input_field and recipe.target_field."
            raise refusal(f"recipe.model={model}", why, fix)
        self._tokenizer, self._model = tokenizer, model
        self._outlines: dict[object, list[Rendered]] = {}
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

    @cached_property
    def _arguments(self) -> Callable[[Any], Any]:
        """Converts a tool call's arguments. Most templates write the JSON themselves, but DeepSeek's take a string."""
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        try:
            self._tokenizer.apply_chat_template(chat, tokenize=False)
        except Exception:  # A template is a program, and may raise anything.
            return lambda arguments: json.dumps(parsed(arguments), ensure_ascii=False)
        return parsed

    def examples(self, messages: list[Message], row: Row) -> list[Rendered]:
        """Each answer is learnt after the prompt that a user of the model would give.

        Mostly, that is one text for the whole chat. A template that rewrites earlier turns needs several.
        """
        outline = self._outline(messages, row)
        # One rendering then shows whether the outline holds, where `_turn_by_turn` needs two for each answer.
        if len(outline) == 1 and self._render(messages, row).startswith((whole := outline[0].filled(messages)).text):
            return [whole]
        return self._turn_by_turn(messages, row)

    def _outline(self, messages: list[Message], row: Row) -> list[Rendered]:
        """The examples of any chat of this form, with marks in place of its texts.

        A template skips what it does not know without an error, and a model would learn from the rest.
        """
        form = tuple(
            (m["role"], is_answer(m), not m["content"], "</think>" in m["content"], bool(m.get("tool_calls")))
            for m in messages
        )
        if (outline := self._outlines.get(form)) is not None:
            return outline
        outlined, needed = [], {}
        for n, (message, (role, is_learnt, is_empty, has_thoughts, has_calls)) in enumerate(
            zip(messages, form, strict=True)
        ):
            mark = f"Zq{n}contentqZ"
            outlined.append(message if is_empty else message | {"content": mark})
            if has_calls:  # Some templates leave out a text beside a call, as their models never write one.
                outlined[n] = _with_calls(outlined[n], "name", f"Zq{n}callqZ{{}}".format)
                needed[f"Zq{n}callqZ"] = f"the tool call in message {n + 1}"
            elif not is_empty:
                needed[mark] = f"message {n + 1}, which has the role {role}"
            if has_thoughts and is_learnt and not has_calls:
                outlined[n]["content"] = f"<think>\nZq{n}thoughtqZ\n</think>\n\n{mark}"
                needed[f"Zq{n}thoughtqZ"] = f"the thoughts in message {n + 1}"
        outline = self._turn_by_turn(outlined, row)
        for mark, what in needed.items():
            if not any(mark in example.text for example in outline):
                fix = "Change the chat, use another model, or put another chat_template.jinja in the model's folder."
                raise refusal(row.where, f"The chat template of {self._model} leaves out {what}.", fix)
        if len(self._outlines) < _MAX_OUTLINES:
            self._outlines[form] = outline
        return outline

    def _turn_by_turn(self, messages: list[Message], row: Row) -> list[Rendered]:
        examples: list[Rendered] = []
        for turn in reversed(range(1, len(messages))):
            if is_answer(messages[turn]):
                text, start = self._answer(messages[:turn], messages[turn], row)
                if not (examples and examples[0].text.startswith(text)):
                    examples.insert(0, Rendered(text))
                examples[0].answers.insert(0, (start, len(text)))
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
            tools = parsed(row.get("tools")) or None
            messages = [_with_calls(m, "arguments", self._arguments) if m.get("tool_calls") else m for m in messages]
            template = _with_fixed_date(self._tokenizer.get_chat_template(tools=tools))
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, tokenize=False, **options
            )
        except Exception as error:  # A template is a program, and may raise anything.
            why = f"The chat template does not take this chat: {error}"
            raise refusal(row.where, why, "Change the chat, or use another model.") from None


def _with_calls(message: Message, key: str, change: Callable[[Any], Any]) -> Message:
    """With the name or the arguments of each tool call changed. They are in the call, or in its `function`."""

    def changed(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(changed, value)) if isinstance(value, list) else value
        return {
            name: change(each) if name == key else changed(each) if name == "function" else each
            for name, each in value.items()
        }

    return message | {"tool_calls": changed(parsed(message["tool_calls"]))}


@cache
def _with_fixed_date(template: str) -> str:
    """Some templates write today's date, but all nodes and each resume must get the same tokens."""
    call = r"""strftime_now\((['"])(.*?)\1\)"""
    return re.sub(call, lambda found: repr(datetime(2025, 1, 1).strftime(found[2])), template)


def encode_chats(source: Source, column: str, tokenizer: Any, template: Template, context: int) -> Iterator[TokenPair]:
    """The last answer within `context` tokens is the target, and all before it is the input."""
    is_test = source.split == "test"
    chats = (each for row in source.rows(column, *COLUMNS) for each in _rendered(row, column, template, is_test))
    for batch in corpus.in_batches(chats, lambda chat: len(chat.text)):
        texts = [chat.text for chat in batch]
        encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        for chat, tokens, encoding in zip(batch, encoded["input_ids"], encoded.encodings, strict=True):
            # `predict` answers the last question, so test data keep their end.
            kept = slice(-context, None) if is_test else slice(context)
            tokens, offsets, last = tokens[kept], encoding.offsets[kept], slice(0)
            for start, end in chat.answers:
                first = bisect_right(offsets, start, 1, key=itemgetter(1))
                if first < (stop := bisect_left(offsets, end, key=itemgetter(0))):
                    tokens[last], last = map(marked, tokens[last]), slice(first, stop)
            yield tokens[: last.start] if last.stop or is_test else [], tokens[last]


def _rendered(row: Row, column: str, template: Template, is_test: bool) -> list[Rendered]:
    messages = messages_of(row, column)
    last = max((turn for turn, message in enumerate(messages) if is_answer(message)), default=0)
    if is_test and messages and not is_answer(messages[-1]):
        examples = [Rendered(template.prompt(messages[:-1] if messages[-1]["role"] == "assistant" else messages, row))]
    elif last:
        examples = template.examples(messages[: last + 1], row)[-1 if is_test else 0 :]
    else:
        roles = ", ".join(dict.fromkeys(message["role"] for message in messages)) or "none"
        why = "The chat has no answer: no message with the role assistant and a content follows another."
        fix = "Add the assistant's answer, or remove the chat. An instruction's answer is in the column output."
        raise refusal(row.where, f"{why} Its roles: {roles}.", fix)
    for example in examples:
        row.checked(example.text)
    return examples
