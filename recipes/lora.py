"""LoRA through PEFT: small trained matrices beside a model's frozen weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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
        return peft.get_peft_model(model, config)


def _require_modules(model: Any, names: list[str]) -> None:
    """PEFT ignores a name that matches nothing, as long as another one matches."""
    layers = [name for name, module in model.named_modules() if getattr(getattr(module, "weight", None), "ndim", 0) > 1]
    unknown = [name for name in names if not any(f".{layer}".endswith(f".{name}") for layer in layers)]
    if unknown or not names:
        why = f"The model has no layer named {unknown[0]} that LoRA can adapt." if unknown else "It names no layer."
        known = ", ".join(dict.fromkeys(layer.rpartition(".")[2] for layer in layers))
        raise refusal(f"recipe.lora_modules=[{','.join(names)}]", why, f"Use {ALL_LINEAR}, or choose from: {known}.")
