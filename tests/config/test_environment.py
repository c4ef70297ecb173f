"""Text from the environment is stored as its reference and a hash. Secrets are known by many names and forms."""

import os
import pickle
from pathlib import Path

import pytest

import launcher
from launcher import Refusal, redaction
from launcher.config.targets import arguments_of
from launcher.config.yaml_file import read_yaml, to_yaml
from launcher.redaction import hide, lacks_secret, redact
from launcher.runs.resume import check_changes, take_folder
from tests.config.test_compose import config
from tests.storage.test_jobs import contents, url
from tests.toys import Toy, free_port, records, write_files

RECIPE = f"recipe={__name__}:Talks"
TOKEN = "DUMMYtoken0123456789"


class Talks(Toy):
    def __init__(self, **arguments):
        super().__init__(validation=[1.0])
        self.arguments = arguments

    def on_start(self, model):
        for text in (*self.arguments.values(), os.environ.get("UNNAMED_TOKEN")):
            print(f"Using {text}.")
        self.progress.log("arguments", f"{list(self.arguments.values())} {os.environ.get('UNNAMED_TOKEN')}")


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setattr(redaction, "_known", set())
    monkeypatch.setattr(redaction, "_references", {})
    for name, value in {
        **{
            "DSN": "user=me pw=DUMMYdsn",
            "HOST": "DUMMYhost",
            "HF_TOKEN": TOKEN,
            "LOGIN": "{user:DUMMYme,ports:[DUMMY1]}",
        },
        **{"RATE": "1e-3", "SWITCH": "True", "FOLDER": str(Path.cwd()), "CHOICE": "cosine"},
    }.items():
        monkeypatch.setenv(name, value)


def saved(*overrides):
    write_files({"job.yaml": "site: {db: '${oc.env:DSN}'}\nrecipe: {b: '${site.db}'}"})
    held = take_folder(config(RECIPE, *overrides, "run_dir=run"), print)
    held.release()
    return held.config


@pytest.mark.parametrize(
    ("overrides", "variable"),
    [
        (["recipe.a=${oc.env:DSN}"], "DSN"),
        (["recipe.a=${oc.env:DSN,other}"], "DSN"),
        (["recipe.a=['x','${oc.env:HOST}/\\${y}']"], "HOST"),
        (["recipe.a='https://${oc.env:HOST}/?token=${oc.env:HF_TOKEN}'"], "HOST"),
        (["recipe.a='${oc.env:FOLDER}/${oc.env:HOST}-${seed}'"], "HOST"),
        (["recipe.a='${oc.decode:${oc.env:LOGIN}}'"], "LOGIN"),
        (["config=job.yaml", "recipe.a=${site}", "recipe.c='db: ${recipe.b}'"], "DSN"),
    ],
)
def test_a_value_is_not_stored_and_a_change_is_refused(overrides, variable, monkeypatch):
    job = saved(*overrides)
    assert "DUMMY" in str(arguments_of(job.recipe))
    assert "DUMMY" not in str(contents("run")) + to_yaml(pickle.loads(pickle.dumps(job)))
    assert config("resume=run").recipe == job.recipe
    monkeypatch.setenv("HF_TOKEN", "another-0123456789")
    for again in (["resume=run"], [RECIPE, *overrides]):
        check_changes(Path("run"), config(*again), pytest.fail)
        with monkeypatch.context() as patch, pytest.raises(Refusal, match="The environment gave it another value"):
            patch.setenv(variable, os.environ[variable].replace("DUMMY", "OTHER"))
            check_changes(Path("run"), config(*again), pytest.fail)


def test_a_change_is_treated_as_its_key_says(monkeypatch):
    job = saved("env_set.A=${oc.env:HOST}", "storage_options.region=${oc.env:HOST}", "recipe.a=${oc.env:DSN}")
    assert to_yaml(job) != to_yaml(job) and "DUMMY" not in to_yaml(job)
    monkeypatch.setenv("HOST", "other")
    said = []
    check_changes(Path("run"), config("resume=run", f"recipe.a='{os.environ['DSN']}'"), said.append)
    assert [text.partition(",")[0] for text in said] == ["env_set.A was ${oc.env:HOST} and has another value now"]


def test_an_older_run_has_the_value_itself(monkeypatch):
    saved("recipe.a=DUMMYhost")
    check_changes(Path("run"), config("resume=run", "recipe.a=${oc.env:HOST}"), pytest.fail)
    with pytest.raises(Refusal, match=r"recipe\.a"):
        check_changes(Path("run"), config("resume=run", "recipe.a=${oc.env:DSN}"), pytest.fail)


def test_numbers_switches_paths_and_the_launchers_choices_are_stored_as_they_are():
    values = {"a": "RATE", "b": "SWITCH", "c": "FOLDER", "d": "UNSET,none given"}
    overrides = [f"recipe.{key}='${{oc.env:{name}}}'" for key, name in values.items()]
    saved(*overrides, "recipe.e=${oc.env:FOLDER}/new", "scheduler.name=${oc.env:CHOICE}")
    stored = read_yaml(Path("run/config.yaml"))
    assert [stored["recipe"][key] for key in "abcde"] == [
        "1e-3",
        "True",
        os.getcwd(),
        "none given",
        f"{os.getcwd()}/new",
    ]
    assert stored["scheduler"]["name"] == "cosine"


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        *((key, "DUMMY", "***") for key in ("openai_key", "private_key", "clientSecret", "dbPassword", "apiKey")),
        *((key, TOKEN, "***") for key in ("stripe_key", "serviceKey", "accessToken", "db.pwd", "credentials.id")),
        ("a", f"hf_{'DUMMY' * 7}", "hf_***"),
        ("headers.x", f"Bearer {TOKEN}", "Bearer ***"),
        ("db", "host=a password=DUMMY port=1", "host=a password=*** port=1"),
        *((key, "layer_12_output.weight", "layer_12_output.weight") for key in ("label_key", "sortKey", "pass")),
    ],
)
def test_secrets_are_known_by_their_name_or_form(key, value, shown):
    assert hide(f"recipe.{key}", value) == shown
    # On a machine without the secrets file, the run asks for it, and does not pass `***` to the recipe.
    assert lacks_secret(f"recipe.{key}", shown) == (shown != value)


def test_a_value_in_the_runs_path_is_not_hidden_in_messages():
    config(RECIPE, "recipe.a=${oc.env:HOST}", "recipe.b=${oc.env:DSN}", "run_dir=runs/${oc.env:HOST}")
    assert redact(f"runs/DUMMYhost {os.environ['DSN']}") == "runs/DUMMYhost ${oc.env:DSN}"


def test_nothing_private_reaches_the_folder_the_store_or_the_terminal(train, monkeypatch, capsys):
    monkeypatch.setenv("UNNAMED_TOKEN", "DUMMYunnamed0123456789")
    job = ("recipe.db=${oc.env:DSN}", "recipe.hf_token=${oc.env:HF_TOKEN}", "recipe.clientSecret=DUMMYtyped")
    folder = train(RECIPE, *job, "max_length.steps=1", slots=1, report=True, upload_to=url()).run_dir
    assert records(folder, "logged.jsonl")[0]["texts"] == {"arguments": "['${oc.env:DSN}', '***', '***'] ***"}
    assert [name for name, data in contents(".").items() if b"DUMMY" in data] == [f"{folder.name}/.secrets.json"]
    assert "DUMMY" not in str(capsys.readouterr()) and b"Using ***." in contents("store")["logs/rank-0.log"]
    monkeypatch.setenv("DSN", "another")
    with pytest.raises(Refusal, match="another value when the run was trained"):
        launcher.evaluate(folder)


@pytest.mark.long
def test_nodes_whose_environments_give_other_values_are_refused(cli, toys_on_path):
    job = (RECIPE, "recipe.db=${oc.env:DSN}", "nodes=2", f"rendezvous=127.0.0.1:{free_port()}", "run_dir=run")
    nodes = [cli.start(*job, env={"DSN": value}) for value in ("DUMMYone", "DUMMYtwo")]
    codes, outputs = zip(*map(cli.finish, nodes), strict=True)
    assert (
        2 in codes and "gives it another value on the rendezvous host" in str(outputs) and "DUMMY" not in str(outputs)
    )
