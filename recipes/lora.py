"""LoRA through PEFT: small trained matrices beside a model's frozen weights."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from launcher import refusal

ALL_LINEAR = "all-linear"


@dataclass(frozen=True)
class Lora:
    """The values of `recipe.lora_rank` and the others."""

    rank: int
    alpha: float
    dropout: float
    modules: str | Sequence[str]

    def add_to(self, model: Any, is_seq2seq: bool) -> Any:
        import peft
        from transformers.pytorch_utils import Conv1D

        # PEFT would take one name for a regular expression, and only a list for the ends of names.
        names = [self.modules] if isinstance(self.modules, str) else list(map(str, self.modules))
        if names != [ALL_LINEAR]:
            _require_modules(model, names)
        config = peft.LoraConfig(
            task_type="SEQ_2_SEQ_LM" if is_seq2seq else "CAUSAL_LM",
            r=self.rank,
            lora_alpha=self.alpha,  # type: ignore[arg-type]  # PEFT only divides it by the rank.
            lora_dropout=self.dropout,
            target_modules=ALL_LINEAR if names == [ALL_LINEAR] else names,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        )
        try:
            return peft.get_peft_model(model, config)
        except ValueError as error:
            why = "PEFT says: " + str(error).partition("\n")[0]
            fix = f"Name other layers with recipe.lora_modules=[...], from: {_short_names(_layers(model))}."
            raise refusal(f"recipe.lora_modules=[{','.join(names)}]", why, fix) from None


def tied_layers(model: Any) -> list[Any]:
    """The adapted layers whose weight another layer uses too, as an output layer often shares the embeddings."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    adapted = (module.base_layer for module in model.modules() if hasattr(module, "base_layer"))
    return [layer for layer in adapted if uses[id(getattr(layer, "weight", None))] > 1]


def merged(model: Any) -> Any:
    """The plain model that computes what the adapted one does."""
    for layer in tied_layers(model):  # Merging into a shared weight would change the other layer too.
        layer.weight = torch.nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()


def _layers(model: Any) -> list[str]:
    return [name for name, module in model.named_modules() if getattr(getattr(module, "weight", None), "ndim", 0) > 1]


def _short_names(layers: list[str]) -> str:
    names = (layer.removesuffix(".base_layer").rpartition(".")[2] for layer in layers if ".lora_" not in layer)
    return ", ".join(dict.fromkeys(names))


def _require_modules(model: Any, names: list[str]) -> None:
    """PEFT ignores a name that matches nothing, as long as another one matches."""
    layers = _layers(model)
    unknown = [name for name in names if not any(f".{layer}".endswith(f".{name}") for layer in layers)]
    if unknown or not names:
        why = f"The model has no layer named {unknown[0]} that LoRA can adapt." if unknown else "It names no layer."
        known = _short_names(layers)
        raise refusal(f"recipe.lora_modules=[{','.join(names)}]", why, f"Use {ALL_LINEAR}, or choose from: {known}.")
