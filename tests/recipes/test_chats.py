"""`finetune` on chats. In a wanted text, a * marks each token that is learnt."""

import csv
import json
from pathlib import Path

import pytest
import torch

import launcher
from launcher import Refusal
from launcher.recipes.chats import Template
from launcher.recipes.finetune import Finetune
from launcher.recipes.messages import messages_of
from launcher.recipes.tables import Row
from tests.recipes.tiny_models import WORDS, ids, load, overrides, tiny, transformers, write
from tests.toys import column, records, same_weights

EACH, PROMPT = "<s>{% for m in messages %}", "{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
PLAIN = EACH + "{{ m.role }} {{ m.content }}<end>\n" + PROMPT
WHOLE = ["<s> user a b <end> assistant *c *<end> user d <end> assistant *e *f *<end>"]
TEMPLATES = {
    "plain": (PLAIN, WHOLE),
    "more after the end": (
        PLAIN.replace("{% endif %}", "{% else %}</s>{% endif %}"),
        WHOLE,
    ),
    "no generation prompt": (
        EACH + "{% if m.role == 'user' %}g {{ m.content }} h{% else %} {{ m.content }}</s>{% endif %}{% endfor %}",
        ["<s> g a b h *c *</s> g d h *e *f *</s>"],
    ),
    "thoughts only in the last answer": (
        EACH + "{{ m.role }} {{ 'h ' if loop.last and m.role != 'user' }}{{ m.content }}<end>" + PROMPT,
        [
            "<s> user a b <end> assistant *h *c *<end>",
            "<s> user a b <end> assistant c <end> user d <end> assistant *h *e *f *<end>",
        ],
    ),
    "a system message only in the last question": (
        EACH + "{{ m.role }} {{ 'h ' if loop.last and m.role == 'user' }}{{ m.content }}<end>" + PROMPT,
        [
            "<s> user h a b <end> assistant *c *<end>",
            "<s> user a b <end> assistant c <end> user h d <end> assistant *e *f *<end>",
        ],
    ),
    "a prompt that begins the answer": (
        PLAIN.replace("assistant {% endif", "assistant h {% endif"),
        WHOLE,
    ),
    "today's date": (
        "{{ 'h' if strftime_now('%F') != '2025-01-01' }}" + PLAIN,
        WHOLE,
    ),
    "no end of turn": (
        EACH + "{{ m.role }} {{ m.content }} " + PROMPT,
        ["<s> user a b assistant *c *</s>", "<s> user a b assistant c user d assistant *e *f *</s>"],
    ),
}


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def calling(arguments):
    call = {"type": "function", "function": {"name": "g", "arguments": arguments}}
    return {"messages": [*chat("a")["messages"], {"role": "assistant", "content": None, "tool_calls": [call]}]}


CHAT = chat("a b", "c", "d", "e f")
CHATS = [
    chat(" ".join("abcdefgh"[n % 4] * (1 + n % 4 * 7)), "efgh"[n % 4], *("a", "b c")[: n % 2 * 2]) for n in range(20)
]


def on_chats(chats=(CHAT,), template=PLAIN, **arguments):
    return {"model": tiny("llama", template), "data": write("chats.jsonl", chats)} | arguments


def learnt(recipe, split="train"):
    texts = []
    for example in recipe.dataset(split):
        inputs, targets = (part[0].tolist() for part in recipe.collate([example])[:2])
        words = [
            f"*{WORDS[target]}" if target >= 0 else WORDS[token]
            for token, target in zip([*inputs[1:], 0], targets, strict=True)
        ]
        texts.append(" ".join(word for word in [WORDS[inputs[0]], *words] if word != "<pad>"))
    return texts


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_and_its_end_are_learnt_after_the_prompt_that_a_user_would_give(name):
    template, wanted = TEMPLATES[name]
    assert learnt(Finetune(**on_chats(template=template))) == wanted


def test_chats_are_the_same_in_any_table_and_a_last_question_is_dropped():
    parquet = pytest.importorskip("pyarrow.parquet")
    messages = [*CHAT["messages"], {"role": "User", "content": "g", "name": "Ann"}]
    parquet.write_table(pytest.importorskip("pyarrow").Table.from_pylist([{"talk": messages}]), "a.parquet")
    with open("a.csv", "w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["id", "Messages"], [1, json.dumps(messages)]])
    for arguments in ({"data": "a.parquet", "text_field": "talk"}, {"data": "a.csv"}):
        assert learnt(Finetune(**on_chats(**arguments))) == WHOLE


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


TURNS, ONLY_LAST = CHAT["messages"], "<s> user a b <end> assistant c <end> user d <end> assistant *e *f *<end>"
FORMS = {
    "parts": (chat(parts("a ", "b"), parts("c"), "d", parts("e f")), WHOLE[0]),
    "weight": ({"messages": [TURNS[0], TURNS[1] | {"weight": 0}, *TURNS[2:]]}, ONLY_LAST),
    "completion": ({"prompt": TURNS[:3], "completion": TURNS[3:]}, ONLY_LAST),
    "ShareGPT": (
        {"system": "g", "conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
        "<s> system g <end> user a <end> assistant *b *<end>",
    ),
    "Alpaca": ({"instruction": "a", "input": "b", "output": "c"}, "<s> user a b <end> assistant *c *<end>"),
    "history": ({"history": [["a b", "c"]], "instruction": "d", "input": "", "output": "e f"}, WHOLE[0]),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_usual_forms_of_a_chat(name):
    row, wanted = FORMS[name]
    assert learnt(Finetune(**on_chats([row]))) == [wanted]


@pytest.mark.parametrize("arguments", ["c.function.arguments | tojson", "'' + c.function.arguments"])
def test_a_tool_calls_arguments_are_learnt_as_one_json_object(arguments):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }} {{ " + arguments + " }}{% endfor %}{{ m.content or '' }}"
    turns = [
        {"from": "human", "value": "a"},
        {"from": "function_call", "value": '{"name": "g", "arguments": {"x": 1}}'},
    ]
    recipe = Finetune(**on_chats(template=PLAIN.replace("{{ m.content }}", calls)))
    for values in (calling({"x": 1}), calling('{"x":1}'), {"messages": turns}):
        row = Row(values, "")
        (example,) = Template(recipe.tokenizer, "").examples(messages_of(row, "messages"), row)
        assert [example.text[slice(*answer)] for answer in example.answers] == ['g {"x": 1}<end>']


def test_a_chat_of_a_known_form_is_rendered_once_unless_the_template_changes_its_texts(monkeypatch):
    template = PLAIN.replace("m.content", "m.content.replace('h', 'g g')")
    recipe = Finetune(**on_chats([chat("a", "h", "b", "c"), *[CHAT] * 50], template, validation_tokens=0))
    render, calls = type(recipe.tokenizer).apply_chat_template, []
    monkeypatch.setattr(
        type(recipe.tokenizer), "apply_chat_template", lambda *a, **k: calls.append(1) or render(*a, **k)
    )
    assert learnt(recipe) == ["<s> user a <end> assistant *g *g *<end> user b <end> assistant *c *<end>", *WHOLE * 50]
    assert len(calls) < 70


def test_a_long_chat_is_cut_and_one_without_room_for_an_answer_is_counted(capsys):
    recipe = Finetune(**on_chats([CHAT, chat("a " * 12, "b")], context=13))
    assert learnt(recipe) == ["<s> user a b <end> assistant *c *<end> user d <end> assistant *e"]
    recipe.prepare()
    assert "1 more are left out, as no answer starts within recipe.context=13" in capsys.readouterr().out


def test_a_chats_length_is_its_padded_width():
    recipe = Finetune(**on_chats([CHAT, chat("a " * 12, "b"), chat("a " * 140, "b")]))
    dataset = recipe.dataset("train")
    widths = [recipe.collate([example])[0].shape[1] for example in dataset]
    assert recipe.lengths(dataset).tolist() == widths == [16, 32, 160]


def test_predict_answers_the_last_question():
    recipe = Finetune(**on_chats(data=None, test_data=write("t.jsonl", [CHAT, chat("g")]), new_tokens=2))
    predictions = recipe.predict(recipe.build_model().eval(), recipe.collate(list(recipe.dataset("test"))))
    assert predictions["input"] == ["user a b assistant c user d assistant", "user g assistant"]
    assert predictions["target"] == ["e f", None]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"template": None}, "has no chat template"),
        ({"chats": [CHAT, chat("a")]}, "line 2.*The chat has no answer"),
        ({"chats": [chat("a", " ")]}, "line 1.*The chat has no answer"),
        ({"chats": [CHAT, {"talk": []}]}, "line 2.*no column 'messages'"),
        ({"chats": [{"messages": [{"who": "human", "says": "a"}]}]}, "each with a role and a content"),
        ({"chats": [chat([{"type": "image"}], "a")]}, "line 1.*not only text"),
        ({"chats": [{"instruction": "a", "answer": "b"}]}, "no answer.*the column output"),
        ({"chats": [CHAT, calling({"a": 1})]}, "line 2.*leaves out the tool call in message 2"),
        (
            {
                "chats": [CHAT | {"system": "g"}],
                "template": PLAIN.replace("in messages", "in messages if m.role != 'system'"),
            },
            "leaves out message 1, which has the role system",
        ),
        (
            {
                "chats": [chat("a", "<think>b</think>c")],
                "template": PLAIN.replace("content", "content.split('</think>')[-1]"),
            },
            "leaves out the thoughts in message 2",
        ),
        (
            {"template": "{{ raise_exception('Too long') if messages[2] }}" + PLAIN},
            "line 1.*not take this chat: Too long",
        ),
        ({"context": 4}, "Use a larger recipe.context"),
    ],
)
def test_refusals(arguments, words):
    with pytest.raises(Refusal, match=f"(?s){words}"):
        Finetune(**on_chats(**arguments)).prepare()


def masked_loss(model, chats):
    """By Transformers, on each chat alone, with a mask made by hand."""
    total = count = 0
    for each in chats:
        tokens, labels = ids("<s>"), [-100]
        for message in each["messages"]:
            text = ids(f"{message['content']} <end>")
            tokens += ids(message["role"]) + text
            labels += [-100, *(text if message["role"] == "assistant" else [-100] * len(text))]
        items = sum(label >= 0 for label in labels)
        total += items * model(input_ids=torch.tensor([tokens]), labels=torch.tensor([labels])).loss.item()
        count += items
    return total / count


def test_the_loss_is_that_of_a_hand_made_mask_and_the_cpu_computes_no_other_logits():
    recipe = Finetune(**on_chats([CHAT, chat("g h", "a")]))
    model, widths = recipe.build_model(), []
    model.lm_head.register_forward_hook(lambda module, inputs, output: widths.append(output.shape[1]))
    loss = recipe.loss(model, recipe.collate(list(recipe.dataset("train"))))
    assert widths == [5] and loss.item() == pytest.approx(masked_loss(model, [CHAT, chat("g h", "a")]), rel=1e-5)


@pytest.mark.long
def test_a_lora_run_starts_at_that_loss_resumes_on_other_slots_and_its_export_stops(train):
    pytest.importorskip("peft")
    tiny("llama", PLAIN, initializer_range=0.3, generation={"min_length": 60})
    recipe = on_chats(CHATS, lora_rank=8, validation_data=write("v.jsonl", CHATS[:4]))
    job = ("max_length.steps=40", "optimizer.lr=0.02", "shuffle=false", "checkpoint.every=38", "reproducible=true")
    run = train(*overrides(recipe), *job, "micro_batch_tokens=64", slots=2)
    assert column(run, "loss")[0] == pytest.approx(masked_loss(load("llama", recipe["model"]), CHATS[:8]), rel=1e-5)
    assert run.validation["exact_match"] == 1
    assert same_weights(run, train(None, resume=run.run_dir / "checkpoints/step-38", slots=1))

    model, tokenizer = load("llama", out := run.run_dir / "pretrained"), transformers.AutoTokenizer.from_pretrained(out)
    prompt = tokenizer.apply_chat_template(CHATS[0]["messages"][:1], add_generation_prompt=True, tokenize=False)
    output = model.generate(**tokenizer(prompt, add_special_tokens=False, return_tensors="pt"), max_new_tokens=9)
    assert output[0].tolist() == ids("<s> user a <end> assistant e <end>") and tokenizer.eos_token == "<end>"
    launcher.predict(run, out="p.jsonl", slots=1)
    assert [line["prediction"] for line in records(Path(), "p.jsonl")] == ["e", "b c", "g", "b c"]


@pytest.mark.long
@pytest.mark.gpus(1)
def test_graphs_serve_chats_of_mixed_length(train):
    chats = [chat("a " * (1 + n * 7 % 23), "b " * (1 + n % 3)) for n in range(40)]
    recipe = overrides(on_chats(chats, validation_tokens=0))
    run = train(*recipe, "max_length.steps=24", "shuffle=false", "amp=bf16", slots=1, device="cuda")
    assert column(run, "loss")[0] == pytest.approx(masked_loss(load("llama", tiny("llama")), chats[:8]), rel=0.01)
    assert run.summary["cuda_graphs"]["replayed"] > 2 * run.summary["cuda_graphs"]["eager"], run.summary["cuda_graphs"]
