"""The DPO example, held against the paper's formula in a plain loop, with one unpadded text at a time."""

import json
import math
import runpy
import sys
from pathlib import Path

import pytest
import torch

from tests.toys import records

EXAMPLE = Path(__file__).parents[2] / "examples/dpo.py"
WORDS = ["end", "a", "b", "c", "d"]
ROWS = [
    {"prompt": "a " * (1 + i % 3), "chosen": "b c " * (1 + i % 2), "rejected": "d a " * (i % 4) + "c"} for i in range(7)
]


def plain_loss(policy, reference):
    def log_probability(model, prompt, answer):
        tokens = [WORDS.index(word) for word in f"{prompt} {answer} end".split()]
        scores = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        return sum(scores[place - 1, tokens[place]] for place in range(len(prompt.split()), len(tokens)))

    def ratio(row, key):
        return log_probability(policy, row["prompt"], row[key]) - log_probability(reference, row["prompt"], row[key])

    return sum(-torch.sigmoid(0.1 * (ratio(row, "chosen") - ratio(row, "rejected"))).log() for row in ROWS) / len(ROWS)


@pytest.mark.long
@pytest.mark.parametrize("slots", [1, 3])
def test_the_example_trains_as_a_plain_loop(monkeypatch, one_thread, slots):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "end"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained("tiny")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=5, attention_dropout=0.5, initializer_range=0.3, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("tiny")
    for split in ("train", "validation"):
        Path(f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    overrides = ["recipe.model=tiny", f"slots={slots}", "device=cpu", "run_dir=run", "optimizer=sgd", "report=false"]
    overrides += ["optimizer.lr=0.5", "global_batch_size=7", "micro_batch_size=2", "max_length.epochs=2"]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *overrides])
    runpy.run_path(str(EXAMPLE), run_name="__main__")

    policy, reference, exported = map(transformers.LlamaForCausalLM.from_pretrained, ["tiny", "tiny", "run/pretrained"])
    optimizer, losses = torch.optim.SGD(policy.parameters(), lr=0.5), []
    for _ in range(2):
        (loss := plain_loss(policy, reference)).backward()
        optimizer.step(), optimizer.zero_grad(), losses.append(loss.item())
    last = plain_loss(policy, reference).item()
    assert [each["loss"] for each in records("run")] == pytest.approx([math.log(2), *losses, last], abs=1e-5)
    assert last < 0.5
    torch.testing.assert_close(exported.state_dict(), policy.state_dict(), atol=1e-5, rtol=0)
