"""A secret is stored as its reference, shown nowhere, and may change on a resume."""

import json
import pickle
import shlex
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import pytest

from launcher import Refusal, redaction
from launcher.cli import compare
from launcher.cli.main import main
from launcher.config.secrets import SECRETS_FILE, shown_values, with_own_secrets
from launcher.config.targets import arguments_of
from launcher.config.yaml_file import read_yaml, to_yaml
from launcher.launch.forkserver.client import warm_servers
from launcher.redaction import hide_override
from launcher.runs.resume import carry_over, take_folder
from launcher.sweep import sweep
from tests.config.test_compose import config, refused
from tests.launch.test_nodes import on_nodes
from tests.toys import Toy

FIRST, SECOND = "first-0123456789abcdef", "second-0123456789abcdef"
RECIPE = f"recipe={__name__}:Private"


class Private(Toy):
    """Needs the secret that the file `expected` has, and puts it into its error and its output."""

    def __init__(self, hf_token=None, fail=False, **others):
        super().__init__()
        self.token, self.fail = hf_token, fail

    def build_model(self):
        assert type(self.token) is str and self.token[::-1] == Path("expected").read_text()
        if self.fail:
            raise ConnectionError(f"The server refused {self.token}")
        return super().build_model()


class Recorder:
    def start(self, folder, config):
        (folder / "logged.json").write_text(json.dumps(config))

    def log(self, records):
        raise OSError(f"Bad login: {Path('expected').read_text()[::-1]}")


@pytest.fixture(autouse=True)
def use_secret(monkeypatch, elsewhere):
    def use_secret(value):
        monkeypatch.setenv("SECRET", value)
        Path("expected").write_text(value[::-1])

    monkeypatch.setattr(redaction, "_known", set())
    monkeypatch.setattr(redaction, "_references", {})
    use_secret(FIRST)
    return use_secret


def files_with_a_secret():
    files = (path for path in Path().rglob("*") if path.is_file())
    return sorted(str(path) for path in files if b"0123456789abcdef" in path.read_bytes())


def saved(*overrides, **request):
    """Makes the run folder `run`, as a start does, and returns the config."""
    held = take_folder(config(*overrides, "run_dir=run", **request), print)
    held.release()
    return held.config


def test_a_secret_from_the_environment_is_nowhere_and_may_change(train, run, use_secret, capsys):
    references = {
        "hf_token": "${oc.env:SECRET}",
        "github_token": "${oc.env:SECRET}",
        "url": "https://host/data?token=${oc.env:SECRET}",
    }
    overrides = [f"recipe.{key}='{value}'" for key, value in references.items()]
    first = train(None, RECIPE, *overrides, f"logger={__name__}:Recorder", "max_length.steps=1", slots=1, report=True)
    assert references.items() <= read_yaml(first.run_dir / "config.yaml")["recipe"].items()
    assert references.items() <= json.loads((first.run_dir / "logged.json").read_text())["recipe"].items()
    assert "${oc.env:SECRET}" in (first.run_dir / "report.html").read_text()

    use_secret(SECOND)
    assert train(None, "max_length.steps=2", resume=first.run_dir, slots=1).summary["steps"] == 2
    failed = run(None, RECIPE, *overrides, "recipe.fail=true", slots=1, report=True)
    assert "The server refused ***" in failed.error
    output = "".join(capsys.readouterr())
    assert "Bad login: ***" in output and "0123456789abcdef" not in output and files_with_a_secret() == []


@pytest.mark.parametrize(
    ("override", "stored"),
    [
        ("recipe.a=${oc.env:SECRET}", "${oc.env:SECRET}"),
        ("recipe.my_token=${oc.env:PLAIN}", "${oc.env:PLAIN}"),
        ("recipe.a=${oc.env:URL}", "${oc.env:URL}"),
        ("recipe.a='Bearer ${recipe.hf_token}'", "Bearer ${recipe.hf_token}"),
        ("recipe.a={b:['${oc.env:SECRET}']}", {"b": ["${oc.env:SECRET}"]}),
        ("recipe.a=${recipe.login}", {"user": "me", "word": "${oc.env:SECRET}"}),
        ("recipe.a='pg://me:${oc.env:PLAIN}@db/runs'", "pg://me:${oc.env:PLAIN}@db/runs"),
        (f"recipe.github_token={FIRST}", "***"),
        (f"recipe.my_token={FIRST}", "***"),
        ("recipe.password=123456", "***"),
        (f"recipe.a='https://host/a?x=1&token={FIRST}&y=2'", "https://host/a?x=1&token=***&y=2"),
        (f"recipe.a='https://me:{FIRST}@host/?sig=${{oc.env:SECRET}}'", "https://***@host/?sig=${oc.env:SECRET}"),
        # These are no secrets.
        ("recipe.a=${oc.env:FOLDER}", "/tmp"),
        ("recipe.eos_token=END", "END"),
        ("recipe.token='<cls>'", "<cls>"),
        ("recipe.sep_token='***'", "***"),
        ("recipe.use_auth_token=true", True),
        ("recipe.a=ssh://git@host/code", "ssh://git@host/code"),
        (r"recipe.a='\${seed}'", r"\${seed}"),
    ],
)
@pytest.mark.long
def test_what_is_stored_gives_the_same_value_again(override, stored, monkeypatch):
    for name, value in {"PLAIN": FIRST, "URL": f"https://host/?token={FIRST}", "FOLDER": "/tmp"}.items():
        monkeypatch.setenv(name, value)
    shared = ["recipe.hf_token=${oc.env:SECRET}", "recipe.login={user:me,word:${oc.env:SECRET}}"]
    job, name = saved(RECIPE, *shared, override), override.partition("=")[0].removeprefix("recipe.")
    assert read_yaml(Path("run/config.yaml"))["recipe"][name] == stored
    assert files_with_a_secret() == ([f"run/{SECRETS_FILE}"] if FIRST in override else [])
    assert config("resume=run").recipe == config("config=run/config.yaml").recipe == job.recipe
    assert FIRST not in repr(job) + to_yaml(pickle.loads(pickle.dumps(job)))


def test_a_typed_secret_is_kept_for_its_owner_only(capsys):
    assert main(["--cfg", "job", RECIPE, f"recipe.hf_token={FIRST}"]) == 0
    assert "hf_token: '***'" in capsys.readouterr().out
    saved(RECIPE, f"recipe.hf_token={FIRST}")
    assert Path("run", SECRETS_FILE).stat().st_mode & 0o777 == 0o600
    Path("run/checkpoints/step-1").mkdir(parents=True)
    Path("run/checkpoints/step-1/config.yaml").write_text(Path("run/config.yaml").read_text())
    assert config("resume=run/checkpoints/step-1").recipe["hf_token"] == FIRST
    Path("run", SECRETS_FILE).unlink()
    assert [(each.what, "Give it again" in each.fix) for each in refused("resume=run").problems] == [
        ("recipe.hf_token", True)
    ]
    assert config("resume=run", f"recipe.hf_token={SECOND}").recipe["hf_token"] == SECOND


def test_a_scripts_arguments_are_hidden_too():
    Path("train.py").touch()
    arguments = ["--api-key", FIRST, f"--hf_token={FIRST}", "--lr", "1", "${HOME}"]
    saved("script=train.py", script_args=arguments)
    assert read_yaml(Path("run/config.yaml"))["script_args"][:5] == ["--api-key", "***", "--hf_token=***", "--lr", "1"]
    assert config("resume=run").script_args == arguments


def test_only_the_secret_may_change_on_a_resume():
    def job(host, token):
        return config(RECIPE, f"recipe.url='https://{host}/a?token={token}'")

    assert carry_over(job("one", FIRST), job("one", "${oc.env:SECRET}"), pytest.fail).recipe["url"].endswith(FIRST)
    assert carry_over(job("one", FIRST), job("one", SECOND), pytest.fail).recipe["url"].endswith(SECOND)
    with pytest.raises(Refusal, match=r"The run has recipe.url=https://one/a\?token=\*\*\*") as caught:
        carry_over(job("one", FIRST), job("two", SECOND), pytest.fail)
    assert "0123456789abcdef" not in repr(caught.value.problems)


def test_an_older_run_with_a_secret_in_clear_resumes_and_loses_it():
    text = to_yaml(saved(RECIPE, "recipe.hf_token=null"))
    Path("run/config.yaml").write_text(text.replace("hf_token: null", f"hf_token: {FIRST}"))
    job = saved("resume=run")
    Path("run/config.yaml").write_text(to_yaml(job))
    assert files_with_a_secret() == [f"run/{SECRETS_FILE}"] and config("resume=run").recipe["hf_token"] == FIRST


@pytest.mark.parametrize(
    "words",
    [
        f"recipe.hf_token={FIRST}(",
        f"recipe.hf_token={FIRST},{SECOND}",
        f"hf_tokn={FIRST}",
        f"--token {FIRST}",
        f"hydra.job.env_set.HF_TOKEN={FIRST}",
        f"init_from=https://host/model?token={FIRST}",
        "recipe.n_filters1=${oc.env:SECRET}",
        f"determined=search.yaml {RECIPE} recipe.hf_token={FIRST}",
    ],
)
def test_a_refusal_shows_no_secret(words, capsys):
    Path("search.yaml").write_text("hyperparameters: {lr: {type: categorical, vals: [1, 2]}}")
    assert main(shlex.split(words)) == 2
    assert "0123456789abcdef" not in "".join(capsys.readouterr())


def test_secrets_inside_an_override_are_hidden():
    assert hide_override("+recipe.a={user:me,api_key:'x,y'}") == "+recipe.a={user:me,api_key:***}"
    assert hide_override("script_args=[--token,abc,--lr,1]") == "script_args=[--token,***,--lr,1]"
    assert hide_override("recipe.a=[https://h/?token=abc,b]") == "recipe.a=[https://h/?token=***,b]"
    assert [hide_override(f"{key}=50256") for key in ("token", "password")] == ["token=50256", "password=***"]
    assert hide_override("recipe.token=${oc.env:A}") == "recipe.token=${oc.env:A}"


def test_each_node_brings_its_own_secret(use_secret):
    sent = json.dumps(shown_values(asdict(config(RECIPE, "recipe.a=${oc.env:SECRET}", "seed=1"))))
    use_secret(SECOND)
    ours = with_own_secrets(json.loads(sent), asdict(config(RECIPE, "recipe.a=${oc.env:SECRET}")))
    assert FIRST not in sent and (arguments_of(ours["recipe"]), ours["seed"]) == ({"a": SECOND}, 1)


@pytest.mark.long
def test_two_nodes_train_with_a_secret_that_they_do_not_exchange(run):
    results = on_nodes(run, *[(None, RECIPE, "recipe.hf_token=${oc.env:SECRET}", "recipe.password=12345678")] * 2)
    assert [result.status for result in results] == ["completed"] * 2 and files_with_a_secret() == []


@pytest.mark.long
def test_a_saved_comparison_shows_no_secret_and_can_be_repeated(monkeypatch, capsys):
    monkeypatch.setattr(compare, "shared_servers", lambda: nullcontext(warm_servers()))
    job = [RECIPE, "recipe.hf_token=${oc.env:SECRET}", "device=cpu", "--variant", f"recipe.api_key={SECOND}"]
    assert main(["compare", *job, "--save", "saved"]) == main(["compare", "--against", "saved"]) == 0
    output = "".join(capsys.readouterr())
    assert "[recipe.api_key=***]" in output and "0123456789abcdef" not in output
    assert files_with_a_secret() == [f"saved/{SECRETS_FILE}"]


@pytest.mark.long
def test_a_sweep_shows_no_secret_and_keeps_its_jobs_when_one_changes(monkeypatch, use_secret, capsys):
    monkeypatch.setattr(sweep, "shared_servers", lambda: nullcontext(warm_servers()))

    def run_sweep(token):
        hydra = ["hydra.sweep.subdir=${hydra.job.override_dirname}", "hydra.job.env_copy=[SECRET]", "run_dir=sweep"]
        hydra += ["hydra.job.config.override_dirname.exclude_keys=[recipe,recipe.hf_token]"]
        job = [
            RECIPE,
            "recipe.hf_token=${oc.env:SECRET}",
            "device=cpu",
            f"recipe.api_key={token}",
            "recipe.fail=false,true",
        ]
        assert main(["-m", *job, *hydra]) == 1
        return "".join(capsys.readouterr())

    output = run_sweep(FIRST)
    use_secret(SECOND)
    output += run_sweep(SECOND)
    assert "1 finished before" in output and "The server refused ***" in Path("sweep/sweep.csv").read_text()
    assert "0123456789abcdef" not in output + str(list(Path().rglob("*")))
    assert {Path(name).name for name in files_with_a_secret()} == {SECRETS_FILE}
