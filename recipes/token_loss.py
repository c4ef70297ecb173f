"""The loss of a Hugging Face language model on a batch of inputs and the targets that follow each token."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from launcher.recipes.corpus import PADDING


@dataclass(frozen=True)
class TokenLoss:
    """What `examine` finds out about a model."""

    adds_terms: bool = False  # Its own loss is more than the cross-entropy, as with a router of experts.
    picks_logits: bool = False  # It can compute the logits of some positions only.
    sees_ahead: bool = False  # It is not causal, so it could copy each target from its input.

    def __call__(self, model: Any, batch: list[torch.Tensor], is_seq2seq: bool) -> Any:
        inputs, targets = batch[:2]
        if is_seq2seq:
            # Each model makes its decoder's inputs from the labels in its own way.
            output = model(input_ids=inputs, attention_mask=batch[3], labels=targets, use_cache=False)
            logits = output.logits
        elif self.adds_terms:
            output = model(**_whole_texts(inputs, targets), use_cache=False)
            logits = output.logits[:, :-1]
        else:
            options = {}
            if self.picks_logits and _may_read_values(targets):
                used = (targets != PADDING).any(0).nonzero()[:, 0]
                if 0 < len(used) < targets.shape[1]:
                    inputs, targets, options = inputs[:, : used[-1] + 1], targets[:, used], {"logits_to_keep": used}
            # Padding comes last, where causal attention hides it from every real token.
            mask = _no_padding(model, inputs)
            logits = model(input_ids=inputs, attention_mask=mask, use_cache=False, **options).logits
        if not self.adds_terms:
            return _cross_entropy(logits, targets)
        if model.training or torch.is_grad_enabled():
            return output.loss
        return output.loss, {"cross_entropy": _cross_entropy(logits, targets)}  # for the perplexity


@torch.no_grad()
def examine(model: Any, is_seq2seq: bool) -> TokenLoss:
    """Runs the model on two short texts that differ in their last token. It leaves the model in eval mode."""
    size = model.get_input_embeddings().weight.shape[0]
    texts = torch.tensor([[1, 2, 3], [1, 2, 4]]) + max(0, size // 2 - 2)
    try:
        output = model.eval()(input_ids=texts, attention_mask=torch.ones_like(texts), labels=texts, use_cache=False)
    except (RuntimeError, ValueError, NotImplementedError):  # Its kernels need a GPU. Its own loss is right anyway.
        return TokenLoss(adds_terms=True)
    # Some models shift the labels, and others expect that of the caller.
    plain = _cross_entropy(output.logits[:, :-1], texts[:, 1:]), _cross_entropy(output.logits, texts)
    change = (output.logits[0] - output.logits[1]).abs()
    annotation = getattr(inspect.signature(model.forward).parameters.get("logits_to_keep"), "annotation", "")
    return TokenLoss(
        adds_terms=output.loss is not None and not any(each.isclose(output.loss, rtol=1e-6) for each in plain),
        picks_logits="Tensor" in str(annotation),
        sees_ahead=not is_seq2seq and bool(change[:-1].max() > 3e-4 * change[-1].max()),
    )


def _cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def _may_read_values(targets: torch.Tensor) -> bool:
    """On a GPU the host would wait for them, and shapes that depend on them rule out graphs."""
    return targets.device.type == "cpu" and not torch.compiler.is_compiling()


def _whole_texts(inputs: torch.Tensor, targets: torch.Tensor) -> dict[str, torch.Tensor]:
    """The batch as Transformers has it: with each text's last token, labels that are not shifted, and a true mask."""
    labels = functional.pad(targets, (1, 0), value=PADDING)
    is_target = labels != PADDING
    mask = is_target.flip(1).cumsum(1).flip(1) > 0
    tokens = torch.where(is_target, labels, functional.pad(inputs, (0, 1)))
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def _no_padding(model: Any, inputs: torch.Tensor) -> torch.Tensor:
    """A mask of ones. Without any mask, Transformers would look for several texts in a row, and warn about padding."""
    if getattr(model.config, "_attn_implementation", None) != "sdpa":
        return torch.ones_like(inputs)
    return inputs.new_ones((), dtype=torch.bool).expand_as(inputs)


def skip_masks_without_padding() -> None:
    """Lets Transformers see from the strides of `_no_padding` that attention needs no mask.

    By itself it reads the mask's values, which makes the host wait. In a CUDA graph or under torch.compile it cannot,
    and builds a dense mask, which rules out the flash kernel.
    """
    from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

    def mask(*args: Any, **options: Any) -> torch.Tensor | None:
        padding, length, window = options.get("attention_mask"), options.get("kv_length"), options.get("local_size")
        if padding is None or padding.stride(-1) or options.get("q_length", length) != length:
            return sdpa_mask(*args, **options)
        is_only_causal = options.get("allow_is_causal_skip") and (window is None or length < window)
        options["allow_is_causal_skip"] = False
        return None if is_only_causal else sdpa_mask(*args, **options)

    AttentionMaskInterface.register("sdpa", mask)
