"""Fine-tuning a Hugging Face language model, causal or sequence-to-sequence, on text, pairs of texts or chats."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from launcher import Recipe, refusal
from launcher.recipes import chats, corpus, lora, messages, pretrained, token_loss
from launcher.recipes.arguments import at_least, fraction, one_of, require_package
from launcher.recipes.pairs import Pairs, collate_pairs, encode_pairs, load_pairs, plain_tokens
from launcher.recipes.sources import Source, Sources

_CONTEXT, _CHAT_CONTEXT, _CHAT_NEW_TOKENS = 128, 2048, 256


class Finetune(Recipe):
    """Fine-tunes a language model from the Hugging Face Hub or a folder, whole or with LoRA.

    `version=1` keeps the tokens and the loss of a run that an earlier release began.
    """

    def __init__(
        self,
        model: str = "distilbert/distilgpt2",
        data: str | None = None,
        text_field: str = "text",
        context: int | None = None,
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
        export_dtype: str | None = None,
        version: int = 2,
    ) -> None:
        at_least(1, context=1 if context is None else context)
        at_least(0, validation_tokens=validation_tokens, new_tokens=new_tokens or 0)
        at_least(0, lora_rank=lora_rank, lora_alpha=lora_alpha or 0)
        fraction(lora_dropout=lora_dropout)
        one_of(("best", "last"), export_weights=export_weights)
        one_of((None, *pretrained.DTYPES), export_dtype=export_dtype)
        if not lora_rank and (lora_alpha, lora_dropout, lora_modules) != (None, 0, "all-linear"):
            why = "That turns LoRA off, but other LoRA arguments are set."
            raise refusal("recipe.lora_rank=0", why, "Add a rank, such as recipe.lora_rank=8.")
        require_package("transformers", "recipe=finetune")
        if lora_rank:
            require_package("peft", f"recipe.lora_rank={lora_rank}")
        self.model, self._context, self._given_new_tokens, self.version = model, context, new_tokens, version
        self._export_weights, self._export_dtype = export_weights, export_dtype
        self.data, self.text_field, self.validation_tokens = data, text_field, validation_tokens
        self._sources = Sources(data, validation_tokens, version, validation_data=validation_data, test_data=test_data)
        self._only_tests = data is None and test_data is not None  # Scoring other data needs no training data.
        self._names_pairs = input_field is not None or target_field is not None
        self._pair_fields = (input_field or "input", target_field or "target")
        alpha = 2 * lora_rank if lora_alpha is None else lora_alpha
        self._lora = lora.Lora(lora_rank, alpha, lora_dropout, lora_modules) if lora_rank else None
        self._loss, self._source_dtype = token_loss.TokenLoss(), torch.float32  # `build_model` finds these.

    def prepare(self) -> None:
        self._check_lengths()
        main = [] if self._only_tests else [self._source("train")]
        for source in main + self._sources.others(self._has_targets):
            if self._has_targets:
                print(self._pairs(source).describe(source, self.context, bool(self._chat_column)))
            else:
                print(corpus.describe(source, self._text_tokens(source)))
        self.build_model()  # That downloads the weights once per node, and not once per slot.

    def _check_lengths(self) -> None:
        if not (limit := self._positions):
            return
        why = f"{self.model} reads {limit} tokens at most."
        texts = self._widest // self.context
        if texts == 2:
            why += " That must hold an input and its target."
        if self._widest > limit:
            raise refusal(f"recipe.context={self.context}", why, f"Use recipe.context={limit // texts} or less.")
        if self._has_pairs and self._new_tokens > (room := limit - (texts - 1) * self.context):
            raise refusal(f"recipe.new_tokens={self._new_tokens}", why, f"Use recipe.new_tokens={room} or less.")

    def dataset(self, split: str) -> corpus.Windows | Pairs | None:
        source = self._source(split)
        if split == "test" and source is None:
            why = "recipe.test_data is not set, and recipe.data has no such split."
            raise refusal("recipe=finetune has no test split", why, "Add recipe.test_data=FILE.")
        if not self._has_targets:
            return corpus.text_dataset(self._sources, split, self._text_tokens, self.context)
        if source and split != "train":
            return self._pairs(source)
        if split not in ("train", "validation"):
            return None
        return self._pairs(self._source("train")).part(split, self._sources.held_out_tokens(only_tables=True))

    def lengths(self, dataset: corpus.Windows | Pairs) -> Any:
        # Windows of text are equally long, so each slot takes its share of them.
        return dataset.widths(self._is_seq2seq, self._widest) if isinstance(dataset, Pairs) else NotImplemented

    def collate(self, examples: Sequence[Any]) -> Any:
        if not self._has_targets:
            return super().collate(examples)
        return collate_pairs(examples, self._padding, self._is_seq2seq, self._widest)

    def build_model(self) -> Any:
        # Many models are published in bf16; the launcher sets the precision of training.
        auto_class = "AutoModelForSeq2SeqLM" if self._is_seq2seq else "AutoModelForCausalLM"
        model = pretrained.load(
            auto_class, self.model, **({"dtype": torch.float32} if self.version > 1 else {})
        ).float()
        self._source_dtype = pretrained.source_dtype(model, self._config)
        token_loss.skip_masks_without_padding()
        if self.version > 1:
            self._loss = token_loss.examine(model, self._is_seq2seq)
            if self._loss.sees_ahead:
                why = (
                    "It is not a causal model: each token sees those after it, as in BERT, so it would only copy them."
                )
                raise refusal(f"recipe.model={self.model}", why, pretrained.MODEL_FIX)
            if self._has_targets:
                pretrained.drop_task_settings(model)
        if self._end is not None:
            pretrained.stop_at(model, self._end)
        if self._lora:
            model = self._lora.add_to(model, self._is_seq2seq)
            if self.version > 1 and self._is_seq2seq and lora.tied_layers(model):
                why = "One of those layers shares its weight with the embeddings, so the adapter could not be merged."
                raise refusal(f"recipe.lora_modules={self._lora.modules}", why, "Leave out lm_head and the embeddings.")
        return model.train()

    def count(self, batch: list[torch.Tensor]) -> int:
        return corpus.count_targets(batch[1])

    def loss(self, model: Any, batch: list[torch.Tensor]) -> Any:
        return self._loss(model, batch, self._is_seq2seq)

    def predict(self, model: Any, batch: list[torch.Tensor]) -> dict[str, Any]:
        if not (self._has_targets and self._new_tokens):
            return {}
        _, targets, prompts, mask = batch
        used = mask.any(0)  # Columns that are all padding would count towards the model's limit of positions.
        prompts, mask = prompts[:, used], mask[:, used]
        room = self._positions - prompts.shape[1] if self._positions and self._chat_column else self._new_tokens
        output = model.generate(
            input_ids=prompts,
            attention_mask=mask,
            max_new_tokens=max(1, min(self._new_tokens, room)),
            do_sample=False,
            pad_token_id=self._padding,
            synced_gpus=False,  # The launcher lets each rank run its own number of passes.
        )
        # A chat's earlier answers are targets too, but belong to the prompt.
        starts = [0] * len(mask) if self._is_seq2seq else (mask.sum(1) - 1).tolist()
        rows = zip(targets.tolist(), starts, strict=True)
        wanted = [[token for token in row[start:] if token != corpus.PADDING] for row, start in rows]
        inputs = [row[own.bool()] for row, own in zip(prompts.cpu(), mask.cpu(), strict=True)]
        return {
            "input": self.tokenizer.batch_decode(inputs, skip_special_tokens=True),
            "prediction": list(map(self._answer, output[:, 0 if self._is_seq2seq else prompts.shape[1] :].tolist())),
            "target": [self._answer(row) if row else None for row in wanted],
        }

    def _answer(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens[: [*tokens, self._end].index(self._end)], skip_special_tokens=True)

    def summarize(self, means: dict[str, float], predictions: dict[str, Any]) -> dict[str, float]:
        metrics = {"perplexity": corpus.perplexity(means.get("cross_entropy", means["loss"]))}
        pairs = zip(predictions.get("prediction", ()), predictions.get("target", ()), strict=False)
        if matches := [got.strip() == wanted.strip() for got, wanted in pairs if wanted is not None]:
            metrics["exact_match"] = sum(matches) / len(matches)
        return metrics

    def export(self, model: Any, folder: Path) -> None:
        if self._export_weights == "best" and (folder / "best.safetensors").exists():
            model.load_state_dict(load_file(folder / "best.safetensors"))
        if self._lora:
            model.save_pretrained(folder / "adapter")
            model = lora.merged(model)
        dtype = pretrained.DTYPES[self._export_dtype] if self._export_dtype else self._source_dtype
        pretrained.save(model, self.tokenizer, folder / "pretrained", dtype, self._end)

    @cached_property
    def _config(self) -> Any:
        return pretrained.load("AutoConfig", self.model)

    @cached_property
    def _positions(self) -> int:
        """The most tokens that the model reads, or 0 if it has no limit."""
        return max(0, getattr(self._config.get_text_config(), "max_position_embeddings", None) or 0)

    @cached_property
    def _is_seq2seq(self) -> bool:
        is_encoder_decoder = getattr(self._config, "is_encoder_decoder", False)
        import transformers

        # The decoder of BART and of some others is a causal model too, which can learn plain text.
        can_be_causal = type(self._config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        return is_encoder_decoder and (self._names_pairs or not can_be_causal)

    @property
    def _has_pairs(self) -> bool:
        return self._names_pairs or self._is_seq2seq

    @cached_property
    def _chat_column(self) -> str | None:
        source = None if self._has_pairs else self._sources.find("test" if self._only_tests else "train")
        row = source.first_row(self.text_field, *messages.COLUMNS) if source and self.version > 1 else None
        return messages.chat_column(row, self.text_field) if row else None

    @property
    def _has_targets(self) -> bool:
        return self._has_pairs or self._chat_column is not None

    @cached_property
    def context(self) -> int:
        return self._context or (
            min(self._positions or _CHAT_CONTEXT, _CHAT_CONTEXT) if self._chat_column else _CONTEXT
        )

    @property
    def _widest(self) -> int:
        """A causal model reads an input and its target in one row."""
        return self.context * (2 if self._has_pairs and not self._is_seq2seq else 1)

    @property
    def _new_tokens(self) -> int:
        if self._given_new_tokens is not None:
            return self._given_new_tokens
        return min(self.context, _CHAT_NEW_TOKENS) if self._chat_column else self.context

    @cached_property
    def tokenizer(self) -> Any:
        return pretrained.load("AutoTokenizer", self.model)

    @cached_property
    def _template(self) -> chats.Template:
        return chats.Template(self.tokenizer, self.model)

    @property
    def _end(self) -> int | None:
        """The token that a causal model learns to end with, which its own config may not name."""
        return None if self._is_seq2seq else self._template.end if self._chat_column else self.tokenizer.eos_token_id

    @cached_property
    def _padding(self) -> int:
        return next(each for each in (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0) if each is not None)

    @cached_property
    def _encoding(self) -> corpus.Encoding:
        tokenizer, vocabulary = self.tokenizer, self.tokenizer.get_vocab()
        return corpus.Encoding(
            name=f"{self.model} {sorted(vocabulary.items())}",
            size=max(vocabulary.values()) + 1,
            encode=partial(plain_tokens, tokenizer),
            end=tokenizer.eos_token_id,
            start=pretrained.start_tokens(tokenizer) if self.version > 1 else (),
        )

    def _source(self, split: str) -> Any:
        source = self._sources.find(split, self._has_targets)
        if source is None and split == "train" and self._has_targets:
            why = f"{self.model} is to learn from pairs of texts or from chats, and none are built in."
            columns = repr(self._chat_column) if self._chat_column else " and ".join(map(repr, self._pair_fields))
            raise refusal("recipe.data is not set", why, f"Give a table, such as JSON Lines, with {columns}.")
        return source

    @property
    def tokens(self) -> np.ndarray:
        return self._text_tokens(self._source("train"))

    def _text_tokens(self, source: Source | None) -> np.ndarray:
        return corpus.load_tokens(source, self.text_field, self._encoding)

    def _pairs(self, source: Source) -> Pairs:
        tokenizer, encoding = self.tokenizer, self._encoding
        settings = (encoding.name, encoding.start, encoding.end, self.context, self.version)
        if column := self._chat_column:
            pairs = chats.encode_chats(source, column, tokenizer, self._template, self.context)
            return load_pairs(source, (*settings, column, tokenizer.chat_template), pairs)
        start = None if self._is_seq2seq or self.version == 1 else encoding.start
        pairs = encode_pairs(source, self._pair_fields, tokenizer, self.context, self._is_seq2seq, start)
        return load_pairs(source, (*settings, self._pair_fields, self._is_seq2seq), pairs)
