"""`finetune` treats a model as Transformers does: its start token, its loss, its dtype, and what it generates."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from launcher import Refusal, evaluate
from launcher.build.engine import build_recipe
from launcher.config.compose.composer import Request, compose
from launcher.config.targets import Given
from launcher.recipes.finetune import Finetune
from launcher.runs.resume import check_folder
from tests.recipes.tiny_models import ids, load, tiny, write
from tests.toys import column

STORED = Path(__file__).parents[1] / "data/run-v2-finetune"


def on_pairs(model, *pairs, **arguments):
    data = write("pairs.jsonl", [{"input": source, "target": target} for source, target in pairs])
    recipe = Finetune(model, data, input_field="input", context=8, **arguments)
    return recipe, recipe.build_model(), recipe.collate(list(recipe.dataset("train")))


def exported(recipe, model):
    recipe.export(model, Path())
    return load("llama", "pretrained")


def test_each_text_has_one_start_token():
    data = write("text.jsonl", [{"text": "a b"}, {"text": "<s> c"}])
    assert Finetune(tiny("llama"), data).tokens.tolist() == ids("<s> a b </s> <s> c </s>")
    recipe = on_pairs(tiny("llama"), ("a", "b"), ("<s> a", "b </s>"))[0]
    assert [torch.cat(pair).tolist() for pair in recipe.dataset("train")] == [ids("<s> a b </s>")] * 2


def test_a_routers_loss_counts_without_the_padding_and_not_in_the_perplexity():
    recipe, model, batch = on_pairs(tiny("mixtral"), ("a b", "c d"), ("e", "f"))
    tokens = torch.tensor([ids("<s> a b c d </s>"), ids("<s> e f </s> <pad> <pad>")])
    labels = torch.tensor([[-100] * 3 + ids("c d </s>"), [-100] * 2 + ids("f </s>") + [-100] * 2])
    own = model(input_ids=tokens, attention_mask=tokens != 0, labels=labels)
    assert own.aux_loss > 1 and recipe.loss(model, batch).item() == pytest.approx(own.loss.item(), rel=1e-6)
    with torch.no_grad():
        loss, means = recipe.loss(model.eval(), batch)
    perplexity = recipe.summarize({"loss": loss, **means}, {})["perplexity"]
    assert perplexity == pytest.approx((own.loss - 0.5 * own.aux_loss).exp().item(), rel=1e-5)


@pytest.mark.parametrize(
    ("source", "asked", "wanted"),
    [
        (torch.bfloat16, None, torch.bfloat16),
        (torch.bfloat16, "fp32", torch.float32),
        (torch.float32, None, torch.float32),
    ],
)
def test_the_export_has_the_dtype_of_the_sources_file_whatever_its_config_says(source, asked, wanted):
    weight, config = load("llama", tiny("llama", dtype=source)).lm_head.weight, Path(tiny("llama"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    recipe = Finetune(tiny("llama"), export_dtype=asked)
    model = recipe.build_model()
    assert model.dtype == torch.float32 and model.lm_head.weight.equal(weight.float())
    assert exported(recipe, model).lm_head.weight.dtype == wanted


@pytest.mark.parametrize("layer", ["lm_head", "embed_tokens"])
def test_an_adapter_on_a_tied_weight_is_merged_into_its_layer_alone(layer):
    pytest.importorskip("peft")
    folder = tiny("llama", tie_word_embeddings=True)
    recipe, model, batch = on_pairs(folder, ("a b", "c d"), lora_rank=2, lora_modules=[layer])
    for weight in filter(lambda each: each.requires_grad, model.parameters()):
        torch.nn.init.normal_(weight)
    trained = recipe.loss(model, batch).item()
    assert recipe.loss(exported(recipe, model), batch).item() == pytest.approx(trained, rel=1e-5)


def test_the_settings_of_the_models_old_task_are_dropped():
    settings = {"min_length": 10, "num_beams": 4, "repetition_penalty": 2.0, "eos_token_id": 3}
    recipe, model, _ = on_pairs(tiny("llama", generation=settings), ("a", "b"))
    for config in (model.generation_config, exported(recipe, model).generation_config):
        assert {name: value for name, value in config.to_diff_dict().items() if name in settings} == {
            "eos_token_id": [2, 3]
        }


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("bert", {}, "not a causal model"),
        ("mamba", {"lora_rank": 2}, "(?s)incompatible with Mamba.*Name other layers.* in_proj"),
        ("t5", {"lora_rank": 2, "lora_modules": "lm_head"}, "shares its weight"),
    ],
)
def test_refusals(name, arguments, words):
    pytest.importorskip("peft")
    with pytest.raises(Refusal, match=words):
        Finetune(tiny(name), **arguments).build_model()


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "data", "losses", "validation"),
    [("on-text", "text", [2.660390, 2.074476], 2.344923), ("on-pairs", "pairs.jsonl", [3.476722, 2.789696], 2.705413)],
)
def test_a_stored_run_goes_on_with_the_tokens_and_the_loss_that_it_began_with(train, name, data, losses, validation):
    """Its release gave these losses. Today the folder, the start token and the router would change them."""
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    run = train(None, f"recipe.data={data}", resume=f"{name}/checkpoints/step-2", slots=1)
    assert column(run, "loss")[2:] == pytest.approx(losses, abs=1e-4)
    assert run.validation["loss"] == pytest.approx(validation, abs=1e-4)


def test_the_command_of_a_stored_run_goes_on_with_resume_auto():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    command = "recipe=finetune recipe.model=model recipe.data=text global_batch_size=4 optimizer.lr=0.02"
    request = Request([*command.split(), "max_length.steps=4", "run_dir=on-text", "resume=auto"])
    config = check_folder(compose(request).config, print)
    assert [config.recipe[name] for name in ("version", "context", "export_dtype")] == [1, 4, "fp32"]
    assert (config.micro_batch_size, config.micro_batch_tokens) == (4, None)


@pytest.mark.long
def test_evaluate_refuses_an_object_without_the_version_of_the_stored_run():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    with pytest.raises(Refusal, match="Pass version=1 to Finetune"):
        evaluate("on-text", "recipe.data=text", recipe=Finetune("model", "text", context=4), slots=1, device="cpu")


def test_an_object_must_have_the_version_of_the_stored_run():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    config = compose(Request(["resume=on-text", "recipe.data=text"])).config
    with pytest.raises(Refusal, match="Pass version=1 to Finetune"):
        build_recipe(config, lambda: Given(Finetune("model", "text", context=4)), check_resume=True)
    given = Finetune("model", "text", context=4, version=1)
    assert build_recipe(config, lambda: Given(given), check_resume=True) is given
