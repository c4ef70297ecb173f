"""Hydra's own settings work, or get a note."""

import os
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from hydra.experimental.callback import Callback
from hydra.utils import get_original_cwd

import launcher
from launcher import Refusal
from launcher.cli.main import main
from launcher.config.compose.composer import Request, compose
from launcher.config.compose.sweep import HydraSweep
from launcher.config.schema import Config
from launcher.config.yaml_file import to_yaml
from launcher.launch.forkserver import client
from launcher.launch.forkserver.client import warm_servers
from launcher.launch.plan import Plan
from launcher.sweep import sweep
from launcher.sweep.pool import RunnableJob, shared_variables
from tests.config.test_compose import config
from tests.conftest import CHECKOUT
from tests.toys import Toy, rank, summary

RECIPE = f"recipe={__name__}:Looks"
SETTINGS = ["hydra.job.chdir=true", f"+hydra.callbacks.mine._target_={__name__}.Recorder", "report=false"]


class Looks(Toy):
    """Writes what it sees into its working directory."""

    def prepare(self):
        Path("prepared").touch()

    def build_model(self):
        Path(f"seen-{rank()}").write_text(f"{os.environ['MINE']} {get_original_cwd()}")
        if os.environ["MINE"].endswith("13"):
            raise ValueError("Unlucky.")
        return super().build_model()


class Recorder(Callback):
    def __init__(self):
        self.path, self.where = Path("calls").absolute(), ""

    def add(self, text):
        with self.path.open("a") as file:
            file.write(f"{text}\n")

    def on_run_start(self, config, **kwargs):
        self.add("run_start")

    def on_run_end(self, config, **kwargs):
        self.add("run_end")

    def on_multirun_start(self, config, **kwargs):
        self.add("multirun_start")
        self.where = " in a sweep"

    def on_multirun_end(self, config, **kwargs):
        self.add("multirun_end")

    def on_job_start(self, config, *, task_function, **kwargs):
        self.add(f"job_start {Path(config.hydra.runtime.output_dir).name} seed={config.seed}{self.where}")

    def on_job_end(self, config, job_return, **kwargs):
        try:
            value = job_return.return_value
        except RuntimeError as error:
            value = str(error).splitlines()[-1]
        self.add(f"job_end {Path(job_return.working_dir).name} {job_return.status.name} {value}")


def calls():
    return Path("calls").read_text().splitlines()


def test_hydras_resolver_works_with_a_config_dir():
    Path("conf").mkdir()
    Path("conf/train.yaml").write_text("recipe:\n  data_dir: ${hydra:runtime.cwd}")
    assert config(config_dirs=[Path("conf")], config_name="train").recipe["data_dir"] == str(Path.cwd())
    assert HydraSweep(Request(["seed=1,2", "run_dir=a"], [Path("conf")], "train")).folder == "a"


def test_a_run_folder_can_be_named_after_the_overrides():
    style = "hydra.job.config.override_dirname.exclude_keys=[slots]"
    folder = "hydra.run.dir=${hydra:runtime.choices.optimizer}/${hydra.job.override_dirname}"
    assert config("seed=3", "optimizer=sgd", "slots=2", style, folder).run_dir.endswith("/sgd/optimizer=sgd,seed=3")
    assert not compose(Request(["hydra.run.dir=MULTIRUN"])).multirun


def test_defaults_and_what_is_true_here_anyway_get_no_note():
    settings = "hydra.job.chdir=false hydra.verbose=false hydra.output_subdir=null hydra.job.name=x hydra.mode=RUN"
    groups = "hydra/job_logging=disabled hydra/hydra_logging=default hydra.job.env_copy=[HOME]"
    composed = compose(Request([*settings.split(), *groups.split()]))
    assert (composed.config, composed.notes, composed.callbacks()) == (config(), [], None)


def test_settings_without_an_effect_get_a_note_in_a_run_and_in_a_sweep():
    settings = [
        "hydra.verbose=true",
        "hydra/job_logging=stdout",
        "hydra.output_subdir=mine",
        "hydra.help.app_name=mine",
    ]
    notes = compose(Request(settings)).notes
    assert [note.partition(":")[0] for note in notes] == [
        "Ignoring hydra.output_subdir",
        "Ignoring hydra.job_logging, hydra.verbose",
        "Ignoring hydra.help",
    ]
    assert HydraSweep(Request(["seed=1,2", *settings])).notes == notes


def test_job_settings_come_from_every_source():
    text = "hydra: {job: {chdir: true, env_set: {A: 1}}}"
    Path("net.py").write_text("class Net: pass")
    for name in ("net.yaml", "nested.yaml"):
        Path(name).write_text(text)
    Path("dotted.yaml").write_text("hydra.job.chdir: true\nhydra.job.env_set.A: 1")
    for source in ("recipe=net.py:Net", "config=nested.yaml", "config=dotted.yaml"):
        job = config(source)
        assert (job.chdir, job.env_set) == (True, {"A": "1"})
    job = config("config=nested.yaml", "hydra.job.chdir=false", "env_set.A=2", "env_set.B=true")
    assert (job.chdir, job.env_set) == (False, {"A": "2", "B": "true"})


def test_env_set_can_refer_to_the_config_and_the_config_to_it(monkeypatch):
    monkeypatch.setenv("A", "a")
    variables = {"A": "${oc.env:A}+${seed}", "B": "${hydra.runtime.output_dir}", "HF_TOKEN": "${oc.env:A}"}
    typed = [f"+hydra.job.env_set.{name}='{value}'" for name, value in variables.items()]
    job = config(*typed, "seed=3", "hydra.run.dir=${hydra.job.name}", "objective.metric=${oc.env:A}")
    assert job.env_set == {"A": "a+3", "B": str(Path.cwd() / "launcher"), "HF_TOKEN": "a"}
    assert (job.objective.metric, os.environ["A"]) == ("a+3", "a") and "HF_TOKEN: ${oc.env:A}" in to_yaml(job)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("env_set=3", "env_set.NAME=VALUE"),
        ("env_set.A=[1]", "a text or a number"),
        ("hydra.job.env_copy=[NO_SUCH_VARIABLE]", "export NO_SUCH_VARIABLE="),
        ("+hydra.job.env_set.A=${hydra:runtime.output_dir}", "Give run_dir"),
        ("+hydra.callbacks.mine._target_=no.Such", "no.Such"),
    ],
)
def test_a_job_setting_that_cannot_work_is_refused(override, words, capsys):
    assert main([override]) == 2 and words in capsys.readouterr().err and list(Path().iterdir()) == []


def test_a_run_gets_its_environment_folder_and_callbacks_and_a_resume_keeps_the_first_two(train):
    before = Path.cwd()
    first = launcher.train(RECIPE, *SETTINGS, "+hydra.job.env_set.MINE=x", "max_length.steps=1", device="cpu", seed=3)
    assert (first.run_dir / "seen-0").read_text() == f"x {before}" and (first.run_dir / "prepared").exists()
    assert (Path.cwd(), os.environ.get("MINE")) == (before, None)
    folder = first.run_dir.name
    assert calls() == [
        "run_start",
        f"job_start {folder} seed=3",
        f"job_end {folder} COMPLETED {first.objective}",
        "run_end",
    ]
    (first.run_dir / "seen-0").unlink()
    train(None, "max_length.steps=2", resume=first.run_dir)
    assert [(first.run_dir / f"seen-{rank}").read_text() for rank in range(2)] == [f"x {before}"] * 2


def test_a_script_runs_in_the_run_folder(train):
    Path("mine.py").write_text("import os\nopen('seen', 'w').write(os.environ['MINE'])")
    result = train(None, "script=mine.py", "hydra.job.chdir=true", "+hydra.job.env_set.MINE=x", slots=1)
    assert (result.run_dir / "seen").read_text() == "x"


@pytest.mark.long
@pytest.mark.parametrize("plugin", ["basic", "submitit_local"])
def test_each_job_of_a_sweep_gets_its_own(plugin, monkeypatch):
    if plugin != "basic":
        pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    monkeypatch.setattr(sweep, "shared_servers", lambda: nullcontext(warm_servers()))
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    job = [RECIPE, *SETTINGS, "+hydra.job.env_set.MINE=${hydra:job.num}-${seed}", "device=cpu", "seed=5,13"]
    assert main(["-m", *job, f"hydra/launcher={plugin}", "run_dir=sweep"]) == 1
    assert [Path(f"sweep/{n}/seen-0").read_text() for n in range(2)] == [f"{x} {Path.cwd()}" for x in ("0-5", "1-13")]
    first, *jobs, last = calls()
    assert (first, last) == ("multirun_start", "multirun_end") and sorted(jobs) == [
        f"job_end 0 COMPLETED {summary('sweep/0')['objective']}",
        "job_end 1 FAILED ValueError: Unlucky.",
        "job_start 0 seed=5 in a sweep",
        "job_start 1 seed=13 in a sweep",
    ]


def test_a_variable_that_torch_reads_at_its_import_gets_its_own_fork_server(monkeypatch):
    monkeypatch.setattr(
        client, "ForkServer", lambda defaults, simulated, fixed: SimpleNamespace(is_alive=True, **fixed)
    )
    servers = client.ForkServers({})
    assert servers.for_device("cpu", {"MINE": "1"}) is servers.for_device("cpu")
    assert servers.for_device("cpu", {"TORCH_LOGS": "dynamo"}).TORCH_LOGS == "dynamo"


def test_the_pool_takes_its_gpus_from_env_set_if_all_jobs_agree():
    def jobs(*gpus):
        configs = [Config(device="cuda", env_set={"CUDA_VISIBLE_DEVICES": x, "N": str(n)}) for n, x in enumerate(gpus)]
        return [RunnableJob(None, Plan(each)) for each in configs]

    assert shared_variables(jobs("2,3", "2,3"), set()) == {"CUDA_VISIBLE_DEVICES": "2,3"}
    with pytest.raises(Refusal, match="the slot pool chooses"):
        shared_variables(jobs("2", "3"), set())


@pytest.mark.long
def test_torchruns_workers_get_them_too(cli):
    words = ["-m", "launcher", RECIPE, *SETTINGS, "+hydra.job.env_set.MINE=x", "device=cpu", "run_dir=run"]
    status, output = cli.finish(cli.torchrun(2, *words, env={"PYTHONPATH": str(CHECKOUT)}), 400)
    assert status == 0, output
    assert [Path(f"run/seen-{rank}").read_text() for rank in range(2)] == [f"x {Path.cwd()}"] * 2
    assert [line.split()[0] for line in calls()] == ["run_start", "job_start", "job_end", "run_end"]


@pytest.mark.parametrize("key", ["run_dir", "hydra.sweep.dir"])
def test_a_sweeps_folder_must_be_local(key, capsys):
    assert main(["-m", "seed=1,2", f"{key}=s3://bucket/sweep"]) == 2 and list(Path().iterdir()) == []
    assert "must be a local folder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("+hydra.sweeper.sampler.colour=red", "unexpected keyword argument 'colour'"),
        ("hydra.sweeper.storage=nothing", "Could not parse"),
    ],
)
@pytest.mark.long
def test_an_error_inside_a_sweeper_shows_its_reason(setting, reason, capsys):
    pytest.importorskip("optuna")
    assert main(["-m", "hydra/sweeper=optuna", "seed=1,2", setting]) != 0
    assert reason in capsys.readouterr().err
