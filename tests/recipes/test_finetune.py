"""`finetune` on pairs and with LoRA. The models are tiny ones from Transformers, whose tokens are whole words."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import launcher
from launcher import Refusal
from launcher.recipes import token_loss
from launcher.recipes.finetune import Finetune
from launcher.recipes.pairs import collate_pairs
from tests.recipes.tiny_models import WORDS, load, overrides, tiny, write
from tests.toys import column, distance, records, same_weights

transformers = pytest.importorskip("transformers")

LIGHT = ("checkpoint.frozen=false", "activation_checkpointing=true")
PAIRS = [{"input": " ".join("abcdefgh"[n % 5 :][: 1 + n % 4]), "target": "abcdefgh"[n % 5]} for n in range(40)]


def on_pairs(model, pairs=PAIRS, **arguments):
    return {"model": model, "data": write("pairs.jsonl", pairs), "input_field": "input", "context": 8} | arguments


def tokens(dataset):
    return [tuple(" ".join(WORDS[token] for token in part) for part in pair) for pair in dataset]


@torch.no_grad()
def own_loss(model, pairs):
    """The mean over the targets' tokens of what Transformers computes for each pair alone, without padding."""
    total = count = 0
    for pair in pairs:
        source, target = ([WORDS.index(word) for word in pair[field].split()] for field in ("input", "target"))
        if model.config.is_encoder_decoder:
            inputs, labels = [*source, 2], [*target, 2]
        else:
            inputs, labels = [1, *source, *target, 2], [-100] * (1 + len(source)) + [*target, 2]
        loss = model.eval()(input_ids=torch.tensor([inputs]), labels=torch.tensor([labels])).loss.item()
        total, count = total + loss * (len(target) + 1), count + len(target) + 1
    return total / count


@pytest.mark.parametrize(
    "name", ["t5", "gpt2", "mistral", *(pytest.param(n, marks=pytest.mark.long) for n in ("bart", "llama"))]
)
def test_a_padded_batch_gives_the_loss_and_the_texts_of_single_pairs(name):
    pairs = [{"input": "a b c d", "target": "e"}, {"input": "f", "target": "g h a"}, {"input": "b b", "target": ""}]
    recipe = Finetune(**on_pairs(tiny(name), pairs, new_tokens=3))
    model, examples = recipe.build_model().eval(), list(recipe.dataset("train"))
    batch = recipe.collate(examples)
    assert recipe.count(batch) == 2 + 4 + 1
    assert recipe.loss(model, batch).item() == pytest.approx(own_loss(model, pairs), rel=1e-5)
    alone = [recipe.predict(model, recipe.collate([example]))["prediction"][0] for example in examples]
    texts = {field: [pair[field] for pair in pairs] for field in ("input", "target")}
    assert recipe.predict(model, batch) == texts | {"prediction": alone}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **kwargs or {})


def model_and_batch(name, **arguments):
    recipe = Finetune(**on_pairs(tiny(name), **arguments))
    return recipe, recipe.build_model().eval(), recipe.collate(list(recipe.dataset("train"))[:4])


@pytest.mark.parametrize(("name", "rank"), [("gpt2", 0), ("llama", 0), ("mistral", 0), ("llama", 2)])
def test_a_causal_model_runs_the_same_ops_in_a_capture_and_reads_no_value(monkeypatch, name, rank):
    if rank:
        pytest.importorskip("peft")
    recipe, model, batch = model_and_batch(name, lora_rank=rank)
    monkeypatch.setattr(token_loss, "_may_read_values", lambda targets: False)  # as on a GPU
    with Calls() as eager:
        recipe.loss(model, batch)
    if not transformers.__version__.startswith("4."):  # That does not ask.
        monkeypatch.setattr(transformers.utils.import_utils, "is_cuda_stream_capturing", lambda: True)
    with Calls() as captured:
        recipe.loss(model, batch)
    assert captured.names == eager.names and not {"aten::_local_scalar_dense", "aten::nonzero"} & {*eager.names}


@pytest.mark.long
@pytest.mark.gpus(1)
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_replay_of_the_loss_on_other_pairs_gives_their_loss(name):
    recipe, model, first = model_and_batch(name)
    model, static = model.cuda(), [part.cuda() for part in first]
    other = [part.cuda() for part in recipe.collate([recipe.dataset("train")[index] for index in (4, 5, 8, 9)])]
    expected, graph = recipe.loss(model, other).item(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = recipe.loss(model, static)
    for part, new in zip(static, other, strict=True):
        part.copy_(new)
    graph.replay()
    assert loss.item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_compiled_attention_gets_no_dense_mask(name):
    recipe, model, batch = model_and_batch(name)
    attentions = []

    def backend(graph, inputs):
        attentions.extend(node.kwargs for node in graph.graph.nodes if "scaled_dot_product" in str(node.target))
        return graph

    compiled = torch.compile(recipe.loss, backend=backend, fullgraph=True)
    torch.testing.assert_close(compiled(model, batch), recipe.loss(model, batch))
    assert [(each["attn_mask"], each["is_causal"]) for each in attentions] == [(None, True)] * 2


def test_pairs_are_padded_to_few_widths():
    def widths(source, target, is_seq2seq):
        pair = torch.ones(source, dtype=torch.long), torch.ones(target, dtype=torch.long)
        return tuple(part.shape[1] for part in collate_pairs([pair], 0, is_seq2seq, 150 if is_seq2seq else 300))

    causal = {widths(n // 2, n - n // 2, False) for n in range(2, 301)}
    assert causal == {(width,) * 4 for width in (16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 300)}
    assert widths(17, 0, False) == (32,) * 4  # The prompt is longer than the text that is scored.
    assert widths(129, 3, True) == (150, 16, 150, 150)


@pytest.mark.long
@pytest.mark.parametrize("name", ["t5", "llama"])
def test_a_model_learns_to_write_the_targets(plain_loop, name):
    loop = plain_loop("finetune", **on_pairs(tiny(name))).start()
    assert loop.validate()["exact_match"] == 0
    assert loop.train(150, lr=0.01).validate()["exact_match"] == 1


def test_a_long_text_is_cut_and_a_causal_models_input_keeps_its_end(capsys):
    pairs = [{"input": "a b c d", "target": "e f g h"}, {"input": "", "target": "a"}]
    seq2seq, causal = (Finetune(**on_pairs(tiny(name), pairs, context=3)) for name in ("t5", "gpt2"))
    assert tokens(seq2seq.dataset("train")) == [("a b </s>", "e f </s>"), ("</s>", "a </s>")]
    assert tokens(causal.dataset("train")) == [("<s> c d", "e f g"), ("<s>", "a </s>")]
    causal.prepare()
    assert "2 pairs. In 1 of them a text reaches recipe.context=3" in capsys.readouterr().out


def test_the_splits():
    def sizes(**arguments):
        recipe = Finetune(**on_pairs(tiny("t5"), [PAIRS[0]] * 40, **arguments))
        return [len(recipe.dataset(split) or ()) for split in ("train", "validation")]

    assert sizes() == [36, 4] and sizes(validation_tokens=8) == [38, 2] and sizes(validation_tokens=0) == [40, 0]
    assert sizes(validation_data=write("other.jsonl", PAIRS[:7])) == [40, 7]

    recipe = Finetune(tiny("t5"), test_data=write("new.jsonl", [{"input": "a"}, {"input": "b", "target": "c"}]))
    recipe.prepare()
    assert tokens(recipe.dataset("test")) == [("a </s>", ""), ("b </s>", "c </s>")]
    assert recipe.summarize({"loss": 0}, {"prediction": ["a", " c"], "target": [None, "c"]})["exact_match"] == 1

    text = write("text.jsonl", [{"text": "a b c"}] * 10)
    recipe = Finetune(
        tiny("gpt2"), text, context=4, validation_data=write("v.jsonl", [{"text": "d e"}]), test_data=text
    )
    assert [len(recipe.dataset(split).tokens) for split in ("train", "validation", "test")] == [50, 4, 50]


def test_a_folder_of_pairs_may_have_a_readme():
    Path("data").mkdir()
    Path("data/README.md").write_text("Three pairs.")
    write("data/a.jsonl", PAIRS[:3])
    assert len(Finetune(tiny("t5"), "data").dataset("train")) == 3


@pytest.mark.long
def test_the_decoder_of_bart_still_learns_plain_text():
    recipe = Finetune(tiny("bart"), write("text.jsonl", [{"text": "a b c"}]))
    assert type(recipe.build_model()).__name__ == "BartForCausalLM" and list(recipe.tokens) == [4, 5, 6, 2]


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("t5", {"data": None}, "recipe.data is not set"),
        ("t5", {"pairs": []}, "It holds no pairs"),
        ("t5", {"pairs": [PAIRS[0], {"input": "a"}]}, r"(?s)line 2.*no column 'target'.*recipe.target_field"),
        ("t5", {"pairs": [{"input": "a", "target": 1}]}, "'target' is not a string"),
        ("t5", {"pairs": [PAIRS[0], ["a", "b"]]}, r'such as \{"input": "...", "target": "..."\}'),
        ("t5", {"test_data": "nowhere"}, "recipe.test_data=nowhere"),
        ("t5", {}, "Add recipe.test_data"),
        ("gpt2", {"input_field": None}, "For pairs, recipe=finetune takes recipe.input_field"),
        ("gpt2", {"context": 17}, "Use recipe.context=16 or less"),
        ("gpt2", {"new_tokens": 25}, "Use recipe.new_tokens=24 or less"),
        ("gpt2", {"lora_alpha": 4}, "Add a rank"),
        ("gpt2", {"lora_rank": 2, "lora_modules": ["c_attn", "q"]}, r"(?s)no layer named q .*c_attn, c_proj, c_fc"),
    ],
)
def test_refusals(name, arguments, words):
    with pytest.raises(Refusal, match=words):
        recipe = Finetune(**on_pairs(tiny(name), **arguments))
        recipe.prepare()
        recipe.dataset("test")


def test_lora_names_the_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(Refusal, match="pip install peft"):
        Finetune(lora_rank=8)


@pytest.mark.parametrize("weights", ["best", "last"])
def test_the_export_has_the_chosen_weights(tmp_path, weights):
    recipe = Finetune(tiny("gpt2"), export_weights=weights)
    model = recipe.build_model()
    last = {name: value.clone() for name, value in model.state_dict().items()}
    best = {name: value + 1 for name, value in last.items()}
    save_file(best, "best.safetensors")
    recipe.export(model, tmp_path)
    assert distance(load("gpt2", "pretrained").state_dict(), {"best": best, "last": last}[weights]) == 0


@pytest.mark.long
@pytest.mark.parametrize(("name", "modules", "count"), [("gpt2", "c_attn", 2 * 2 * (16 + 48)), ("t5", ["q", "v"], 768)])
def test_lora_trains_only_the_adapter(plain_loop, name, modules, count):
    loop = plain_loop("finetune", **on_pairs(tiny(name), lora_rank=2, lora_modules=modules)).start()
    assert sum(parameter.numel() for parameter in loop.model.parameters() if parameter.requires_grad) == count
    assert loop.validate()["loss"] > loop.train(10, lr=0.01).validate()["loss"]


@pytest.mark.long
def test_a_lora_run_leaves_its_best_model_and_resumes_on_other_slots(train):
    peft = pytest.importorskip("peft")
    recipe = overrides(on_pairs(tiny("t5"), lora_rank=2, lora_dropout=0.1, test_data=write("t.jsonl", PAIRS[:5])))
    # The objective is the highest loss, so that the best step is not the last.
    job = ("max_length.steps=4", "validate.every=2", "objective.mode=max", "optimizer.lr=0.02", "micro_batch_size=2")
    run = train(*recipe, *job, "aggregation_frequency=2", "reproducible=true", *LIGHT)
    best, last = column(run, "loss", "validation")
    assert run.best_step == 2 and last < best - 0.01
    merged = load("t5", run.run_dir / "pretrained")
    adapted = peft.PeftModel.from_pretrained(load("t5", tiny("t5")), run.run_dir / "adapter")
    assert [own_loss(model, PAIRS[-4:]) for model in (merged, adapted)] == pytest.approx([best, best], rel=1e-5)

    # The adapter, and AdamW's two moments of it.
    adapter = sum(parameter.numel() for name, parameter in adapted.named_parameters() if "lora_" in name)
    files = (run.run_dir / "checkpoints/step-4").glob("*.safetensors")
    assert sum(value.numel() for file in files for value in load_file(file).values()) == pytest.approx(
        3 * adapter, rel=0.02
    )
    assert same_weights(run, train(None, resume=run.run_dir / "checkpoints/step-2", slots=1))

    launcher.predict(run, split="test", out="p.jsonl", slots=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.run_dir / "pretrained")
    outputs = [merged.generate(**tokenizer(pair["input"], return_tensors="pt"), max_new_tokens=8) for pair in PAIRS[:5]]
    texts = [tokenizer.decode(output[0], skip_special_tokens=True) for output in outputs]
    assert records(".", "p.jsonl") == [pair | {"prediction": text} for pair, text in zip(PAIRS, texts, strict=False)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "device", "switches"),
    [
        ("t5", "cpu", ("amp=bf16",)),
        pytest.param(
            "llama", "cuda", ("recipe.lora_rank=2", "amp.level=O2", "amp.init_scale=256"), marks=pytest.mark.gpus(2)
        ),
    ],
)
def test_a_sharded_run_leaves_its_best_model(train, name, device, switches):
    job = ("max_length.steps=4", "validate.every=2", "objective.mode=max", "optimizer.lr=0.02", "micro_batch_size=3")
    run = train(*overrides(on_pairs(tiny(name))), *job, "shard_model=true", *LIGHT, *switches, device=device)
    best, last = column(run, "loss", "validation")
    assert run.best_step == 2 and last < best - 0.02
    exported = load(name, run.run_dir / "pretrained")
    assert own_loss(exported, PAIRS[-4:]) == pytest.approx(best, abs=(best - last) / 10)
    if name == "llama":  # What LoRA does not train has not been rounded to fp16.
        assert exported.lm_head.weight.equal(load(name, tiny(name)).lm_head.weight)
