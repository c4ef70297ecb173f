import inspect
import json
import math
import sys

import pytest
import torch

from launcher import Refusal
from launcher.recipes import corpus
from launcher.recipes.pictures import save_sheet


@pytest.mark.parametrize("name", ["mnist", "gpt", "gan", "finetune", "contrastive"])
def test_the_yaml_lists_every_argument_with_its_default(plain_loop, name):
    if name == "finetune":
        pytest.importorskip("transformers")
    loop = plain_loop(name)
    parameters = inspect.signature(type(loop.recipe)).parameters
    assert loop.arguments == {key: parameter.default for key, parameter in parameters.items()}


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mnist", "n_filters1", 0),
        ("mnist", "dropout2", 1.0),
        ("mnist", "dropout1", math.nan),
        ("gpt", "heads", 0),
        ("gpt", "width", 30),
        ("gpt", "validation_tokens", -1),
        ("gan", "latent", -1),
        ("contrastive", "embedding", 0),
        ("finetune", "context", 0),
        ("finetune", "new_tokens", -1),
        ("finetune", "lora_rank", -1),
        ("finetune", "lora_dropout", 1),
        ("finetune", "export_weights", "first"),
        ("finetune", "export_dtype", "int8"),
        ("gpt", "version", 3),
    ],
)
def test_a_value_out_of_range_is_refused(plain_loop, name, key, value):
    with pytest.raises(Refusal, match=f"recipe.{key}={value}"):
        plain_loop(name, **{key: value})


def test_mnist_has_the_weights_of_determineds_network(plain_loop):
    model = plain_loop("mnist").start().model
    assert sum(parameter.numel() for parameter in model.parameters()) == 320 + 18_496 + 1_179_776 + 1290


@pytest.mark.parametrize("channels_last", [False, True])
def test_mnist_learns(plain_loop, channels_last):
    loop = plain_loop("mnist", n_filters1=8, n_filters2=8, channels_last=channels_last).start()
    assert loop.train(80).validate()["accuracy"] > 0.75


@pytest.mark.long
def test_gpt_learns_more_than_the_frequency_of_letters(plain_loop, capsys):
    loop = plain_loop("gpt", context=32, validation_tokens=4096).start()
    assert "Python's own manual" in capsys.readouterr().out
    shares = torch.tensor(loop.recipe.dataset("validation").tokens).bincount() / 4097
    assert loop.validate()["perplexity"] > 200
    assert loop.train(100).validate()["perplexity"] < 0.8 * torch.special.entr(shares).sum().exp()


def test_gpt_neither_sees_nor_counts_padding(plain_loop):
    loop = plain_loop("gpt").start()
    exact = [torch.tensor([[1, 2]]), torch.tensor([[2, 3]])]
    padded = [torch.tensor([[1, 2, 99]]), torch.tensor([[2, 3, corpus.PADDING]])]
    assert loop.recipe.count(padded) == 2
    torch.testing.assert_close(loop.recipe.loss(loop.model, padded), loop.recipe.loss(loop.model, exact))


def test_the_gan_learns_and_exports_a_picture(plain_loop, tmp_path):
    loop = plain_loop("gan").start()
    assert loop.validate()["distance"] > 30
    assert loop.train(150).validate()["distance"] < 15
    loop.recipe.export(loop.model, tmp_path)
    assert (tmp_path / "samples.png").read_bytes().startswith(b"\x89PNG")


def test_the_gans_distance_is_frechets(plain_loop):
    real = torch.tensor([[-1.0, 0.0], [1.0, 0.0]])
    result = plain_loop("gan").recipe.summarize({}, {"real": real, "fake": 3 * real + torch.tensor([0.0, 5.0])})
    assert result["distance"] == pytest.approx(5**2 + (3 - 1) ** 2)


def test_a_sheet_holds_its_images_row_by_row(tmp_path):
    pillow = pytest.importorskip("PIL.Image")
    save_sheet(torch.arange(8).view(4, 1, 2, 1) / 255, columns=2, path=tmp_path / "a.png")
    with pillow.open(tmp_path / "a.png") as image:
        assert image.size == (2, 4) and list(image.tobytes()) == [0, 2, 1, 3, 4, 6, 5, 7]


def test_finetune_names_the_missing_package(plain_loop, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(Refusal, match="pip install transformers"):
        plain_loop("finetune")


def test_finetune_refuses_a_folder_without_a_model(plain_loop, tmp_path):
    pytest.importorskip("transformers")
    with pytest.raises(Refusal, match="cannot be loaded"):
        plain_loop("finetune", model=str(tmp_path)).start()


@pytest.fixture(scope="module")
def distilgpt2():
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilbert/distilgpt2 cannot be downloaded: {error}")
    return "distilbert/distilgpt2"


@pytest.mark.long
def test_finetune_learns_and_from_pretrained_loads_the_result(plain_loop, distilgpt2, tmp_path):
    import transformers

    data = tmp_path / "data.jsonl"
    data.write_text((json.dumps({"text": "Slots agree on every overflow."}) + "\n") * 40)
    loop = plain_loop("finetune", model=distilgpt2, data=str(data), context=8).start()
    assert loop.model.training
    before = loop.validate()["perplexity"]
    assert loop.train(3, lr=2e-4).validate()["perplexity"] < before / 5

    loop.recipe.export(loop.model, tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "pretrained")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "pretrained")
    assert tokenizer.decode(loop.recipe.tokens[:10]).startswith("Slots agree on every overflow.<|endoftext|>Sl")
    tokens = torch.tensor(loop.recipe.tokens[None, :9].tolist())
    ours = loop.recipe.loss(loop.model, [tokens[:, :-1], tokens[:, 1:]])
    torch.testing.assert_close(model(tokens, labels=tokens).loss, ours)

    with pytest.raises(Refusal, match="reads 1024 tokens at most"):
        plain_loop("finetune", model=str(tmp_path / "pretrained"), data=str(data), context=2000).start()
