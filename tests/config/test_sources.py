"""Which source wins, and that values arrive as they were written."""

import shlex
from pathlib import Path

import pytest

from launcher import AMPConfig
from launcher.config.compose.composer import parse_overrides
from launcher.config.schema import Length
from tests.config.test_compose import config, refused

NET = "class Net:\n def __init__(self, ranks=None, a=None, b=None): pass"


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize("recipe", ["mnist", "gpt"])
@pytest.mark.parametrize("source", ["determined=theirs.yaml", "config=ours.yaml", "+experiment=ours"])
def test_a_file_wins_over_the_defaults_of_a_recipe_chosen_on_the_command_line(recipe, source):
    write("theirs.yaml", "hyperparameters: {global_batch_size: 8, lr: 0.05}\nsearcher: {max_length: {batches: 3}}")
    ours = "# @package _global_\nglobal_batch_size: 8\noptimizer: {lr: 0.05}\nmax_length: {batches: 3}"
    write("ours.yaml", ours)
    write("conf/experiment/ours.yaml", ours)
    job = config(source, f"recipe={recipe}", config_dirs=[Path("conf")])
    assert (job.global_batch_size, job.optimizer["lr"], job.max_length) == (8, 0.05, Length(batches=3))
    assert job.recipe == config(f"recipe={recipe}").recipe


def test_naming_the_recipe_again_keeps_its_arguments():
    write("run/config.yaml", "recipe: {_target_: 'launcher.recipes.mnist:Mnist', n_filters1: 4}\nglobal_batch_size: 8")
    for source in ("config=run/config.yaml", "resume=run"):
        job = config(source, "recipe=mnist")
        assert (job.recipe["n_filters1"], job.recipe["n_filters2"], job.global_batch_size) == (4, 64, 8)


@pytest.mark.parametrize("text", ["recipe: gpt", "defaults: [{recipe: gpt}]"])
def test_a_replaced_recipe_leaves_no_defaults_behind(text):
    write("mine.yaml", text)
    assert config("config=mine.yaml", "recipe=mnist") == config("recipe=mnist")


def test_the_last_of_two_options_for_one_class_wins():
    target = "# @package _global_\nrecipe:\n  _target_: launcher.recipes.mnist:Mnist\n"
    write("conf/recipe/small.yaml", f"{target}  n_filters1: 2\n  n_filters2: 2\nseed: 1")
    write("conf/recipe/large.yaml", f"{target}  n_filters1: 128\nclip_norm: 1")
    write("mine.yaml", "recipe: small\nclip_norm: 2")
    job = config("config=mine.yaml", "recipe=large", config_dirs=[Path("conf")])
    assert (job.recipe["n_filters1"], job.recipe["n_filters2"], job.seed, job.clip_norm) == (128, 64, 0, 2)


def test_the_sweep_for_a_determined_search_keeps_the_users_overrides():
    write("net.py", NET)
    write("s.yaml", "hyperparameters: {a: {type: categorical, vals: ['x,y', '1', 2, [3, b]]}}\nsearcher: {name: grid}")
    typed = ["determined=s.yaml", "recipe=net.py:Net", "slots=2"]
    words = shlex.split(refused(*typed, config_dirs=[Path()]).problems[0].fix)
    assert words[:-1] == ["Run:", "python", "-m", "launcher", "-m", "--config-dir", ".", *typed]
    choices = parse_overrides(words[-1:])[0].sweep_string_iterator()
    assert [config(*typed, f"recipe.a={text}").recipe["a"] for text in choices] == ["x,y", "1", 2, [3, "b"]]


@pytest.mark.parametrize("text", ['recipe.ranks: {"layers.0.q": 4}', 'recipe: {ranks: {"layers.0.q": 4}}'])
def test_keys_with_dots_inside_an_argument_stay_whole(text):
    write("net.py", NET)
    write("mine.yaml", text)

    def ranks(*overrides):
        return config("recipe=net.py:Net", "config=mine.yaml", *overrides).recipe["ranks"]

    assert ranks() == ranks("recipe.a=${seed}") == {"layers.0.q": 4}
    assert ranks("recipe.ranks={layers.1.q:2}") == {"layers.0.q": 4, "layers.1.q": 2}
    assert ranks("recipe.ranks.layers.0.q=8") == {"layers.0.q": 8}
    assert ranks("~recipe.ranks.layers.0.q") == {}


def test_interpolations_keep_their_meaning(monkeypatch):
    monkeypatch.setenv("NAME", "b")
    write("net.py", NET)
    values = r"""['${.1}', {x: 1}, '${recipe.${oc.env:NAME}}', 'n${seed}', '\${seed}', '${oc.select:none,5}']"""
    write("mine.yaml", f"recipe:\n  a: {values}\n  b: [2]\n  ranks: ${{recipe.a[0].x}}")
    recipe = config("recipe=net.py:Net", "config=mine.yaml").recipe
    assert (recipe["a"], recipe["ranks"]) == ([{"x": 1}, {"x": 1}, [2], "n0", "${seed}", 5], 1)


@pytest.mark.parametrize(
    ("first", "double"), [("x" * 1000, "'${A}${A}'"), ("x" * 1000, "['${A}', '${A}']"), ("''", "'${A}${A}'")]
)
def test_interpolations_that_multiply_are_refused(first, double, monkeypatch):
    monkeypatch.setattr("launcher.config.tree.interpolation.MAX_LOOKUPS", 200)
    lines = [f"  a{n + 1}: " + double.replace("A", f"recipe.a{n}") for n in range(40)]
    write("mine.yaml", "\n".join(["recipe:", f"  a0: {first}", *lines]))
    assert "Use fewer interpolations" in str(refused("config=mine.yaml"))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("!!int abc", "line 2"),
        ("!!int ''", "line 2"),
        ("!!float abc", "line 2"),
        ("!!bool abc", "line 2"),
        ("!!timestamp abc", "Bad YAML"),
        ("!!set {a}", "Bad YAML"),
        ("9" * 5000, "200 digits"),
        ("0x" + "f" * 5000, "200 digits"),
        (f"'{'9' * 5000}'", "4,096 characters"),
        ("${oc.env:NO_SUCH_VARIABLE}", "export NO_SUCH_VARIABLE="),
    ],
    ids=lambda text: text[:16],
)
def test_a_value_that_cannot_be_read_gets_a_short_refusal(value, words):
    write("mine.yaml", f"seed: 1\nslots: {value}")
    message = str(refused("config=mine.yaml"))
    assert words in message and len(message) < 300


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("seed=" + "9" * 5000, "200 digits"),
        ("init_from=" + "x" * 300, "no such file"),
        ("batch_size=8", "Did you mean global_batch_size?"),
        ("devices=2", "Did you mean slots?"),
        ("trainer.max_epochs=2", "Did you mean max_length.epochs?"),
        ("precision=bf16", "Did you mean amp=bf16?"),
        ("precision=16-mixed", "Did you mean amp=fp16?"),
        ("amp=fp32", "amp=none"),
        ("run_dir=s3://bucket/run", "must be a local folder"),
        ("hydra.run.dir=gs://bucket/run", "must be a local folder"),
        ("init_from=https://host/model.safetensors", "must be a local path"),
        ("config=https://host/a.yaml", "must be a local path"),
        ("recipe.data_dir=s3://bucket/data", "must be a local path"),
    ],
    ids=lambda text: text[:24],
)
def test_a_habit_from_elsewhere_is_refused_with_the_fix(override, words):
    assert words in str(refused(override))


@pytest.mark.parametrize("name", ["mine.YAML", "mine.yml", "mine.json"])
def test_a_file_with_a_defaults_list_may_have_another_extension(name):
    write(name, '{"defaults": [{"optimizer": "sgd"}], "seed": 3}')
    assert config(f"config={name}") == config("optimizer=sgd", "seed=3")


def test_a_no_break_space_in_a_defaults_list_is_named():
    Path("mine.yaml").write_bytes("defaults:\n  - optimizer:\xa0sgd".encode())
    assert "no-break space" in str(refused("config=mine.yaml"))


@pytest.mark.long
def test_a_config_is_printed_in_an_ascii_locale(cli):
    Path("mine.yaml").write_bytes("objective: {metric: précision}".encode())
    status, output = cli("--cfg", "job", "config=mine.yaml", env={"PYTHONIOENCODING": "ascii"})
    assert status == 0 and "metric: précision" in output


def test_amp_fp16_is_the_default_preset():
    assert config("amp=fp16").amp == AMPConfig.default()
