"""Loading a Hugging Face model, and saving it so that it behaves as it did in training."""

import copy
import os
from pathlib import Path
from typing import Any

import torch

from launcher import refusal

DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
    **dict.fromkeys(("fp32", "float32"), torch.float32),
}
MODEL_FIX = "Give a causal or sequence-to-sequence language model: its name on the Hugging Face Hub, or a folder."
# The settings of generation that hold for any task: special tokens, and how to sample when a user asks for it.
_LASTING = ("_token_id", "bad_words_ids", "do_sample", "temperature", "top_k", "top_p", "cache_implementation")


def load(auto_class: str, model: str, **options: Any) -> Any:
    # On a GPU, Transformers would download compiled kernels at the first validation, and fail there when offline.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    import transformers

    try:
        loader = getattr(transformers, auto_class)
        return loader.from_pretrained(os.path.expanduser(model), trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise refusal(f"recipe.model={model} cannot be loaded", reason, MODEL_FIX) from None


def source_dtype(model: Any, config: Any) -> torch.dtype:
    """Of a model that has just been loaded in fp32. A config may name a dtype that is narrower than its file's."""
    dtype = config.dtype if config.dtype in DTYPES.values() else torch.float32
    sample = max(model.parameters(), key=torch.numel).detach().flatten()[: 1 << 20]
    return dtype if sample.to(dtype).float().equal(sample) else torch.float32


def start_tokens(tokenizer: Any) -> tuple[int, ...]:
    """What the tokenizer puts before each text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    return tuple(encoded["input_ids"][: [*encoded["special_tokens_mask"], 0].index(0)])


def drop_task_settings(model: Any) -> None:
    """A least length, beams or a penalty on repeats suited the model's old task, and would spoil the learnt targets."""
    settings = model.generation_config.to_diff_dict()
    kept = {name: value for name, value in settings.items() if name.endswith(_LASTING)}
    model.generation_config = type(model.generation_config)(**kept)


def stop_at(model: Any, end: int) -> None:
    """Makes `generate` stop at the token that the model learns to end with, besides those that it knows."""
    known = model.generation_config.eos_token_id
    ends = list(dict.fromkeys([end, *(known if isinstance(known, list) else [] if known is None else [known])]))
    model.generation_config.eos_token_id = ends if len(ends) > 1 else end


def save(model: Any, tokenizer: Any, folder: Path, dtype: torch.dtype, end: int | None) -> None:
    if end is not None:
        model.config.eos_token_id = model.generation_config.eos_token_id
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end)
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
