"""Tiny models from Transformers, whose tokens are whole words."""

import json
from pathlib import Path

import pytest
import torch

from tests.families import BOTH_SIDES, DECODER, ENCODER, T5, TOKENS

transformers = pytest.importorskip("transformers")

WORDS = ["<pad>", "<s>", "</s>", "<unk>", *"abcdefgh", "<end>", "user", "assistant", "system"]
CAUSAL, SEQ2SEQ = "AutoModelForCausalLM", "AutoModelForSeq2SeqLM"
MODELS = {
    "t5": (SEQ2SEQ, T5),
    "bart": (SEQ2SEQ, TOKENS | BOTH_SIDES),
    "gpt2": (CAUSAL, TOKENS | {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}),
    "llama": (CAUSAL, DECODER),
    "mistral": (CAUSAL, DECODER | {"sliding_window": 3}),
    "mixtral": (CAUSAL, DECODER | {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}),
    "mamba": (CAUSAL, TOKENS | {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}),
    "bert": (CAUSAL, TOKENS | ENCODER),
}


def tiny(name, template=None, dtype=torch.float32, generation=None, **settings):
    """Saves a model with random weights in the test's folder, unless it has one of that name, and gives its path."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    folder, (auto_class, config) = Path(f"tiny-{name}").absolute(), MODELS[name]
    if folder.exists():
        return str(folder)
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(["<end>"])
    around = "$A </s>" if auto_class == SEQ2SEQ else "<s> $A"
    words.post_processor = processors.TemplateProcessing(around, special_tokens=[("<s>", 1), ("</s>", 2)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template, **special)
    tokenizer.save_pretrained(folder)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **config | {"vocab_size": len(WORDS)} | settings)
        model = getattr(transformers, auto_class).from_config(config).to(dtype)
    model.generation_config.update(**generation or {})
    model.save_pretrained(folder)
    return str(folder)


def load(name, folder):
    return getattr(transformers, MODELS[name][0]).from_pretrained(folder, dtype="auto")


def write(name, lines):
    Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return name


def ids(text):
    return [WORDS.index(word) for word in text.split()]


def overrides(arguments):
    return ["recipe=finetune", *(f"recipe.{key}={value}" for key, value in arguments.items())]
