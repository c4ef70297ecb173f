"""`init_from` with weights as Transformers publishes them, held against `from_pretrained`."""

import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from launcher import Recipe, Refusal
from launcher.checkpoint.init_from import load_initial_weights
from tests.toys import column

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
# Since release 5, Transformers joins the experts' weights.
NO_EXPERT = (
    "lack .*experts.3" if transformers.__version__.startswith("4.") else "cannot make model.layers.0.mlp.experts"
)

SMALL = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
MORE = {
    "llama": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 11, "num_key_value_heads": 2},  # Expert 10 must not come before expert 2.
}
TOKENS = torch.randint(40, (6, 12), generator=torch.Generator().manual_seed(1))


def config_of(family, **changes):
    return transformers.AutoConfig.for_model(family, initializer_range=0.3, **SMALL | MORE.get(family, {}) | changes)


def build(family, kind="ForCausalLM", **changes):
    return getattr(transformers, f"AutoModel{kind}").from_config(config_of(family, **changes))


def publish(family, kind="ForCausalLM", **options):
    torch.manual_seed(0)
    build(family, kind).bfloat16().save_pretrained("published", **options)


def pretrained(kind="ForCausalLM"):
    return getattr(transformers, f"AutoModel{kind}").from_pretrained("published", dtype=torch.float32)


def load(model, path="published"):
    """The names that stay new, and what the run says."""
    notes = []
    return load_initial_weights(model, Path(path), SimpleNamespace(note=notes.append)), notes[0]


def lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options))


@pytest.mark.parametrize(
    ("family", "saved", "built"),
    [
        ("gpt_neox", "ForCausalLM", "ForCausalLM"),
        ("mixtral", "ForCausalLM", "ForCausalLM"),
        ("mixtral", "ForCausalLM", ""),
        ("llama", "", "ForCausalLM"),
    ],
)
def test_the_weights_are_those_of_from_pretrained(family, saved, built):
    publish(family, saved, max_shard_size="4KB")
    model = build(family, built)
    assert load(model)[0] == []
    torch.testing.assert_close(model.state_dict(), pretrained(built).state_dict(), rtol=0, atol=0)


def torch_reads_the_old_format():
    torch.save({}, "old.bin", _use_new_zipfile_serialization=False)
    try:
        return torch.load("old.bin", weights_only=True) == {}
    except pickle.UnpicklingError:
        return False


def test_a_file_of_the_old_format_that_torch_refuses_is_named_with_the_fix():
    torch.save({"net": torch.nn.Linear(1, 1)}, "old.bin", _use_new_zipfile_serialization=False)
    with pytest.raises(Refusal, match=r"(?s)old\.bin.*before torch 1\.6.*save its state_dict again"):
        load(torch.nn.Linear(1, 1), "old.bin")


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_folder_with_a_torch_file_and_old_names(is_zip):
    if not is_zip and not torch_reads_the_old_format():
        pytest.skip("this torch refuses all files of the format from before 1.6")
    publish("bert", "")
    expected, file = pretrained("").state_dict(), Path("published/model.safetensors")
    state = {name.replace("Norm.weight", "Norm.gamma"): value + 1 for name, value in load_file(file).items()}
    state["embeddings.position_ids"] = torch.arange(4)
    torch.save(state, "published/pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    file.unlink()
    load(model := build("bert", ""))
    assert torch.equal(model.embeddings.LayerNorm.weight, expected["embeddings.LayerNorm.weight"] + 1)


def test_another_head_and_the_parts_around_the_model_stay_new():
    publish("bert", "ForMaskedLM")
    model = torch.nn.ModuleDict({"net": build("bert", "ForTokenClassification"), "own": torch.nn.Linear(1, 1, False)})
    new, note = load(model)
    assert new == ["net.classifier.weight", "net.classifier.bias", "own.weight"]
    assert "start as new: net.classifier.weight" in note and "not used: cls.predictions" in note
    torch.testing.assert_close(model.net.bert.state_dict(), pretrained("ForMaskedLM").bert.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "drop", "add", "message"),
    [
        ({"num_hidden_layers": 3}, None, None, "They lack model.layers.2"),
        ({"num_hidden_layers": 1}, None, None, "no place for model.layers.1"),
        ({"num_local_experts": 4}, None, None, r"shape \(11, 16\) there, and \(4, 16\) here"),
        ({"tie_word_embeddings": True}, None, None, "differ there, and are one tied weight here"),
        ({}, "lm_head.weight", None, "They lack lm_head.weight"),
        ({}, "model.layers.0.block_sparse_moe.experts.3.w1.weight", None, NO_EXPERT),
        ({}, None, "lm_head.weight_scale", "no place for lm_head.weight_scale"),
    ],
)
def test_weights_that_do_not_fit_are_refused(changes, drop, add, message):
    publish("mixtral")
    state = load_file("published/model.safetensors") | ({add: torch.ones(1)} if add else {})
    save_file({name: value.clone() for name, value in state.items() if name != drop}, "published/model.safetensors")
    with pytest.raises(Refusal, match=message):
        load(build("mixtral", **changes))


def test_lora_starts_as_the_model_without_it():
    publish("mixtral")
    new, _ = load(model := lora(build("mixtral"), modules_to_save=["lm_head"]))
    assert len(new) == 8 and all("lora_" in name for name in new)
    torch.testing.assert_close(model(TOKENS).logits, pretrained()(TOKENS).logits)

    def own():
        return torch.nn.ModuleDict({"q_proj": torch.nn.Linear(2, 2)})

    torch.save((first := own()).state_dict(), "own.pt")
    load(model := lora(own()), "own.pt")
    torch.testing.assert_close(model.q_proj(torch.ones(2)), first.q_proj(torch.ones(2)))


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_an_adapter_that_starts_from_the_weights_is_refused(options):
    publish("llama")
    with pytest.raises(Refusal, match="only a plain LoRA adapter"):
        load(lora(build("llama"), **options))


class OnMeta(Recipe):
    def __init__(self, family, with_lora):
        self.family, self.with_lora = family, with_lora

    def build_model(self):
        with torch.device("meta"):
            return lora(build(self.family)) if self.with_lora else build(self.family)

    def dataset(self, split):
        return TOKENS if split == "train" else None

    def loss(self, model, tokens):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss


JOB = ("init_from=published", "optimizer=sgd", "optimizer.lr=0.1", "global_batch_size=6", "max_length.steps=2")


@pytest.mark.long
def test_a_sharded_model_on_the_meta_device_trains_as_from_pretrained(train):
    publish("mixtral", max_shard_size="4KB")
    recipe, model, losses = OnMeta("mixtral", False), pretrained(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        (loss := recipe.loss(model, TOKENS)).backward()
        optimizer.step(), optimizer.zero_grad(), losses.append(loss.item())
    assert column(train(recipe, *JOB, shard_model=True), "loss") == pytest.approx(losses, rel=1e-5)


@pytest.mark.long
def test_lora_on_the_meta_device_starts_as_the_published_model_on_any_slots(train):
    publish("llama")
    recipe = OnMeta("llama", True)
    first, second = column(train(recipe, *JOB, slots=1), "loss")
    assert first == pytest.approx(recipe.loss(pretrained(), TOKENS).item(), rel=1e-5) and second < first - 1e-3
    sharded = train(recipe, *JOB, "checkpoint.frozen=false", shard_model=True)
    assert column(sharded, "loss") == pytest.approx([first, second], rel=1e-5)
