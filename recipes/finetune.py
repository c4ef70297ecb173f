"""Fine-tuning a Hugging Face language model, causal or sequence-to-sequence, on text or on pairs of texts."""

import importlib.util
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn import functional

from launcher import Recipe, refusal
from launcher.recipes import corpus
from launcher.recipes.arguments import at_least, fraction
from launcher.recipes.lora import Lora
from launcher.recipes.pairs import PairEncoder, Pairs, collate_pairs, load_pairs


class Finetune(Recipe):
    """Fine-tunes a language model from the Hugging Face Hub or a folder, whole or with LoRA."""

    def __init__(
        self,
        model: str = "distilbert/distilgpt2",
        data: str | None = None,
        text_field: str = "text",
        context: int = 128,
        validation_tokens: int = 4096,
        validation_data: str | None = None,
        test_data: str | None = None,
        input_field: str | None = None,
        target_field: str | None = None,
        new_tokens: int | None = None,
        lora_rank: int = 0,
        lora_alpha: float | None = None,
        lora_dropout: float = 0.0,
        lora_modules: str | Sequence[str] = "all-linear",
        export_weights: str = "best",
    ) -> None:
        at_least(1, context=context)
        at_least(0, validation_tokens=validation_tokens, new_tokens=new_tokens or 0)
        at_least(0, lora_rank=lora_rank, lora_alpha=lora_alpha or 0)
        fraction(lora_dropout=lora_dropout)
        if export_weights not in ("best", "last"):
            raise refusal(f"recipe.export_weights={export_weights}", "It must be best or last.", "Use one of those.")
        if not lora_rank and (lora_alpha, lora_dropout, lora_modules) != (None, 0, "all-linear"):
            why = "That turns LoRA off, but other LoRA arguments are set."
            raise refusal("recipe.lora_rank=0", why, "Add a rank, such as recipe.lora_rank=8.")
        _require_package("transformers", "recipe=finetune")
        if lora_rank:
            _require_package("peft", f"recipe.lora_rank={lora_rank}")
        self.model, self.context, self._export_weights = model, context, export_weights
        self.data, self.text_field, self.validation_tokens = data, text_field, validation_tokens
        self._other_data = {"validation": validation_data, "test": test_data}
        self._names_pairs = input_field is not None or target_field is not None
        self._pair_fields = (input_field or "input", target_field or "target")
        self._new_tokens = context if new_tokens is None else new_tokens
        alpha = 2 * lora_rank if lora_alpha is None else lora_alpha
        self._lora = Lora(lora_rank, alpha, lora_dropout, lora_modules) if lora_rank else None

    def prepare(self) -> None:
        # Scoring other data needs no training data.
        if self.data is not None or not self._other_data["test"]:
            self._describe("data", self.data)
        for split, data in self._other_data.items():
            if data is not None:
                self._describe(f"{split}_data", data)
        # Loading the weights here downloads them once per node, and not once per slot.
        self._check_lengths(getattr(self.build_model().config, "max_position_embeddings", None))

    def _describe(self, key: str, data: str | None) -> None:
        if self._has_pairs:
            print(self._pairs(key, data).describe(str(data), self.context))
        else:
            print(corpus.describe(data, self.tokens if key == "data" else self._text_tokens(key, data)))

    def _check_lengths(self, limit: int | None) -> None:
        if not limit or limit < 0:
            return
        why = f"{self.model} reads {limit} tokens at most."
        texts = 2 if self._has_pairs and not self._is_seq2seq else 1
        if texts == 2:
            why += " That must hold an input and its target."
        if texts * self.context > limit:
            raise refusal(f"recipe.context={self.context}", why, f"Use recipe.context={limit // texts} or less.")
        if self._has_pairs and self._new_tokens > (room := limit - (texts - 1) * self.context):
            raise refusal(f"recipe.new_tokens={self._new_tokens}", why, f"Use recipe.new_tokens={room} or less.")

    def dataset(self, split: str) -> corpus.Windows | Pairs | None:
        if (data := self._other_data.get(split)) is not None:
            key = f"{split}_data"
            if self._has_pairs:
                return self._pairs(key, data)
            return corpus.Windows(self._text_tokens(key, data), self.context)
        if split == "test":
            raise refusal(
                "recipe=finetune has no test split", "recipe.test_data is not set.", "Add recipe.test_data=FILE."
            )
        held_out = 0 if self._other_data["validation"] else self.validation_tokens
        if self._has_pairs and split in ("train", "validation"):
            return self._pairs("data", self.data).part(split, held_out)
        return None if self._has_pairs else corpus.windows(self.tokens, split, self.context, held_out)

    def collate(self, examples: Sequence[Any]) -> Any:
        if not self._has_pairs:
            return super().collate(examples)
        return collate_pairs(examples, self._padding, self._is_seq2seq, self.context)

    def build_model(self) -> Any:
        # Many models are published in bf16; the launcher sets the precision of training.
        model = self.pretrained("AutoModelForSeq2SeqLM" if self._is_seq2seq else "AutoModelForCausalLM").float()
        _skip_masks_without_padding()
        return (self._lora.add_to(model, self._is_seq2seq) if self._lora else model).train()

    def count(self, batch: list[torch.Tensor]) -> int:
        return corpus.count_targets(batch[1])

    def loss(self, model: Any, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, targets = batch[:2]
        if self._is_seq2seq:
            # Each model makes its decoder's inputs from the labels in its own way.
            logits = model(input_ids=inputs, attention_mask=batch[3], labels=targets, use_cache=False).logits
        else:
            # Padding comes last, where causal attention hides it from every real token.
            logits = model(input_ids=inputs, attention_mask=_no_padding(model, inputs), use_cache=False).logits
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    def predict(self, model: Any, batch: list[torch.Tensor]) -> dict[str, Any]:
        if not (self._has_pairs and self._new_tokens):
            return {}
        _, targets, prompts, mask = batch
        used = mask.any(0)  # Columns that are all padding would count towards the model's limit of positions.
        prompts, mask = prompts[:, used], mask[:, used]
        # A causal model has learnt to end a target with the tokenizer's end token, which its own config may not name.
        end = {} if self._is_seq2seq else {"eos_token_id": self.tokenizer.eos_token_id}
        output = model.generate(
            input_ids=prompts,
            attention_mask=mask,
            max_new_tokens=self._new_tokens,
            do_sample=False,
            pad_token_id=self._padding,
            synced_gpus=False,  # The launcher lets each rank run its own number of passes.
            **end,
        )
        wanted = [[token for token in row if token != corpus.PADDING] for row in targets.tolist()]
        return {
            "input": [
                self._decode(row[own.bool()].tolist()) for row, own in zip(prompts.cpu(), mask.cpu(), strict=True)
            ],
            "prediction": list(map(self._decode, output[:, 0 if self._is_seq2seq else prompts.shape[1] :].tolist())),
            "target": [self._decode(row) if row else None for row in wanted],
        }

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def summarize(self, means: dict[str, float], predictions: dict[str, Any]) -> dict[str, float]:
        metrics = {"perplexity": corpus.perplexity(means["loss"])}
        pairs = zip(predictions.get("prediction", ()), predictions.get("target", ()), strict=False)
        if matches := [got.strip() == wanted.strip() for got, wanted in pairs if wanted is not None]:
            metrics["exact_match"] = sum(matches) / len(matches)
        return metrics

    def export(self, model: Any, folder: Path) -> None:
        if self._export_weights == "best" and (folder / "best.safetensors").exists():
            model.load_state_dict(load_file(folder / "best.safetensors"))
        if self._lora:
            model.save_pretrained(folder / "adapter")
            model = model.merge_and_unload()
        model.save_pretrained(folder / "pretrained")
        self.tokenizer.save_pretrained(folder / "pretrained")

    @cached_property
    def _is_seq2seq(self) -> bool:
        config = self.pretrained("AutoConfig")
        import transformers

        # The decoder of BART and of some others is a causal model too, which can learn plain text.
        can_be_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        return getattr(config, "is_encoder_decoder", False) and (self._names_pairs or not can_be_causal)

    @property
    def _has_pairs(self) -> bool:
        return self._names_pairs or self._is_seq2seq

    @cached_property
    def tokenizer(self) -> Any:
        return self.pretrained("AutoTokenizer")

    @cached_property
    def _padding(self) -> int:
        return next(each for each in (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0) if each is not None)

    @cached_property
    def _vocabulary(self) -> str:
        """Stands for the tokenizer in the cache of tokens."""
        return f"{self.model} {sorted(self.tokenizer.get_vocab().items())}"

    @cached_property
    def tokens(self) -> np.ndarray:
        return self._text_tokens("data", self.data)

    def _text_tokens(self, key: str, data: str | None) -> np.ndarray:
        tokenizer = self.tokenizer
        encoding = corpus.Encoding(
            name=self._vocabulary,
            size=max(tokenizer.get_vocab().values()) + 1,
            encode=lambda text: tokenizer.encode(text, add_special_tokens=False, verbose=False),
            end=tokenizer.eos_token_id,
        )
        return corpus.load_tokens(data, self.text_field, encoding, key)

    def _pairs(self, key: str, data: str | None) -> Pairs:
        if data is None:
            why = f"{self.model} is to learn from pairs of texts, and none are built in."
            fields = " and ".join(map(repr, self._pair_fields))
            raise refusal("recipe.data is not set", why, f"Give a JSON Lines file whose objects have {fields}.")
        encoder = PairEncoder(self.tokenizer, self.context, self._is_seq2seq)
        return load_pairs(key, data, self._pair_fields, encoder, self._vocabulary)

    def pretrained(self, auto_class: str) -> Any:
        # On a GPU, Transformers would download compiled kernels at the first validation, and fail there when offline.
        os.environ.setdefault("USE_HUB_KERNELS", "0")
        import transformers

        try:
            return getattr(transformers, auto_class).from_pretrained(
                os.path.expanduser(self.model), trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            fix = "Give a causal or sequence-to-sequence language model: its name on the Hugging Face Hub, or a folder."
            raise refusal(f"recipe.model={self.model} cannot be loaded", reason, fix) from None


def _no_padding(model: Any, inputs: torch.Tensor) -> torch.Tensor:
    """A mask of ones. Without any mask, Transformers would look for several texts in a row, and warn about padding."""
    if getattr(model.config, "_attn_implementation", None) != "sdpa":
        return torch.ones_like(inputs)
    return inputs.new_ones((), dtype=torch.bool).expand_as(inputs)


def _skip_masks_without_padding() -> None:
    """Lets Transformers see from the strides of `_no_padding` that attention needs no mask.

    By itself it reads the mask's values, which makes the host wait. In a CUDA graph or under torch.compile it cannot,
    and builds a dense mask, which rules out the flash kernel.
    """
    if importlib.util.find_spec("transformers.masking_utils") is None:  # Before 4.53, each model makes its own mask.
        return
    from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

    def mask(*args: Any, **options: Any) -> torch.Tensor | None:
        padding, length, window = options.get("attention_mask"), options.get("kv_length"), options.get("local_size")
        if padding is None or padding.stride(-1) or options.get("q_length", length) != length:
            return sdpa_mask(*args, **options)
        is_only_causal = options.get("allow_is_causal_skip") and (window is None or length < window)
        options["allow_is_causal_skip"] = False
        return None if is_only_causal else sdpa_mask(*args, **options)

    AttentionMaskInterface.register("sdpa", mask)


def _require_package(name: str, what: str) -> None:
    if importlib.util.find_spec(name) is None:
        raise refusal(what, f"It needs the {name} package, which is not installed.", f"Run: pip install {name}")
