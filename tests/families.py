"""Unmodified models from Transformers, built tiny from their configs, with random examples for each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from launcher import Phase, Recipe
from launcher.data.micro_batches import collate

VOCABULARY = 40
ENCODER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = ENCODER | TOKENS | {"num_key_value_heads": 1}
T5 = TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
BOTH_SIDES = {"d_model": 16} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 32}.items()
}
IMAGES = {"image_size": 16, "patch_size": 4}
# Rounding can change the side of a ReLU, and so the whole gradient of a tiny model.
RESNET = {
    "hidden_act": "silu",
    "embedding_size": 8,
    "hidden_sizes": [8, 16],
    "depths": [1, 1],
    "layer_type": "basic",
}


def tokens(length=8):
    return torch.randint(3, VOCABULARY, (length,))


def text():
    """Padded, with a random length."""
    ids, mask = tokens(), torch.arange(8) < torch.randint(5, 9, ())
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def translation():
    return text() | {"labels": tokens(5)}


def picture(size=16):
    return {"pixel_values": torch.randn(3, size, size)}


def classified():
    return picture() | {"labels": torch.randint(2, ())}


def boxes():
    count = int(torch.randint(1, 3, ()))
    labels = {"class_labels": torch.randint(2, (count,)), "boxes": 0.2 + 0.4 * torch.rand(count, 4)}
    return picture() | {"labels": labels}


@dataclass(frozen=True)
class Family:
    """A class of Transformers, the arguments of its config, and a function that draws one example."""

    kind: str
    config: dict
    example: Callable[[], dict]
    checkpointing: bool = False

    def build(self):
        import transformers  # It takes seconds, so only the processes that train import it.

        kind = getattr(transformers, self.kind)
        model = kind(kind.config_class(**self.config))
        if self.checkpointing:
            model.gradient_checkpointing_enable()
        return model


FAMILIES = {
    # Tied weights
    "bert": Family("BertForMaskedLM", ENCODER | TOKENS, text),
    "gpt2": Family("GPT2LMHeadModel", TOKENS | {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8}, text),
    # Rotary embeddings with autocast off, RMSNorm, and activation checkpointing with dropout
    "llama": Family("LlamaForCausalLM", DECODER | {"attention_dropout": 0.1}, text, checkpointing=True),
    # Mixtures of experts: one with stacked weights, and one whose experts may get no token
    "mixtral": Family("MixtralForCausalLM", DECODER | {"num_local_experts": 4, "output_router_logits": True}, text),
    "switch": Family(
        "SwitchTransformersForConditionalGeneration",
        T5 | {"num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
        translation,
    ),
    "t5": Family("T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-gelu"}, translation),
    "mamba": Family("MambaForCausalLM", TOKENS | {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}, text),
    # CTC, weight norm, whole layers that drop out, and masks drawn with NumPy
    "wav2vec2": Family(
        "Wav2Vec2ForCTC",
        ENCODER
        | TOKENS
        | {"conv_dim": [8, 8], "conv_kernel": [4, 4], "conv_stride": [2, 2], "ctc_loss_reduction": "mean"}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "layerdrop": 0.5, "mask_time_length": 2},
        lambda: {"input_values": torch.randn(80), "labels": tokens(4)},
    ),
    # Frozen position embeddings
    "whisper": Family(
        "WhisperForConditionalGeneration",
        BOTH_SIDES | TOKENS | {"num_mel_bins": 8, "max_source_positions": 8, "decoder_start_token_id": 1},
        lambda: {"input_features": torch.randn(8, 16), "labels": tokens(5)},
    ),
    # Detection: Hungarian matching, labels as a list of dicts, and frozen BatchNorm. With the usual small weights, all
    # queries predict nearly the same, and rounding decides the matching.
    "detr": Family(
        "DetrForObjectDetection",
        BOTH_SIDES
        | {
            "num_queries": 3,
            "init_std": 0.3,
            "activation_function": "gelu",
            "backbone_config": {"model_type": "resnet", **RESNET},
        },
        boxes,
    ),
    "yolos": Family(
        "YolosForObjectDetection",
        ENCODER
        | {
            "image_size": [16, 16],
            "patch_size": 4,
            "num_detection_tokens": 3,
            "initializer_range": 0.3,
            "layer_norm_eps": 0.01,
        },
        boxes,
    ),
    # Drop-path
    "swin": Family(
        "SwinForImageClassification",
        {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 2}
        | {"drop_path_rate": 0.3},
        classified,
    ),
    "convnext": Family(
        "ConvNextForImageClassification",
        {
            "num_stages": 2,
            "hidden_sizes": [8, 16],
            "depths": [1, 2],
            "drop_path_rate": 0.3,
            "layer_scale_init_value": 0.5,
        },
        classified,
    ),
    # BatchNorm
    "resnet": Family("ResNetForImageClassification", RESNET, classified),
    # Patches that are masked at random. With the default eps, the mask token's first gradient is too large for fp16.
    "mae": Family(
        "ViTMAEForPreTraining",
        ENCODER | IMAGES | {f"decoder_{key}": value for key, value in ENCODER.items()} | {"layer_norm_eps": 1e-3},
        picture,
    ),
    # A parameter without dimensions
    "clip": Family(
        "CLIPModel",
        {"text_config": ENCODER | TOKENS, "vision_config": ENCODER | IMAGES, "projection_dim": 8},
        lambda: picture() | {"input_ids": tokens()},
    ),
}


def collate_family(examples):
    """Detection models take their labels as a list."""
    columns = {key: [example[key] for example in examples] for key in examples[0]}
    return {key: column if isinstance(column[0], dict) else collate(column) for key, column in columns.items()}


def family_loss(name, model, batch):
    options = {"return_loss": True} if name == "clip" else {}
    return model[name](**batch[name], **options).loss


class Families(Recipe):
    """Each family is a phase, with its own optimizer and loss scale. So a worker imports Transformers once for all."""

    def __init__(self, names=tuple(FAMILIES), size=48):
        self.names, self.size = names, size

    def build_model(self):
        return nn.ModuleDict({name: FAMILIES[name].build() for name in self.names})

    def dataset(self, split):
        size = self.size if split == "train" else 4
        return [{name: FAMILIES[name].example() for name in self.names} for _ in range(size)]

    def collate(self, examples):
        return {name: collate_family([example[name] for example in examples]) for name in self.names}

    def phases(self, model):
        return [Phase(name, model[name], partial(family_loss, name)) for name in self.names]

    def loss(self, model, batch):
        """For validation."""
        losses = {name: family_loss(name, model, batch) for name in self.names}
        return sum(losses.values()), losses
