"""Jobs with `upload_to` and `resume=URL`, on a store that is a local folder."""

import json
import shutil
import signal
from pathlib import Path

import fsspec
import pytest

from launcher import Refusal
from launcher.cli.main import main
from launcher.config.compose.composer import Request, compose
from launcher.config.yaml_file import to_yaml
from launcher.object_store import Store, StoreError
from launcher.runs.checkpoints import find_damage
from tests.toys import Net, records, summary, target, until

JOB = ("recipe.dropout=0.2", "global_batch_size=8", "micro_batch_size=2", "reproducible=true", "amp.level=O1")


def url(name="store"):
    return f"file://{Path(name).absolute()}"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_run_goes_on_from_its_url_on_an_empty_disk_with_the_same_bits(run, train, capsys):
    job = (target("Net"), *JOB, "checkpoint.every=2", "validate.every=2")
    unbroken = train(*job, "max_length.steps=9", slots=1)
    first = train(*job, "max_length.steps=6", "storage_options.secret=hunter22", upload_to=url(), report=True)
    local, stored = contents(first.run_dir), contents("store")
    assert b"hunter22" in local[".secrets.json"] and not any(b"hunter22" in data for data in stored.values())
    results = {name for name in local if not name.startswith((".", "checkpoints/"))}
    assert {"config.yaml", "summary.json", "report.html", "model.safetensors", "best.safetensors"} < results
    assert all(stored[name] == local[name] for name in results)
    assert find_damage(Path("store/checkpoints/step-6")) is None and "hunter22" not in str(capsys.readouterr())

    # Another run, a copy of this run, and a change that makes it another run are refused, and change nothing.
    for words, settings in [
        ("That URL holds another run", {"upload_to": url()}),
        ("That URL holds another run", {"resume": first.run_dir, "run_dir": "new"}),
        ("resuming with seed=1", {"resume": url(), "run_dir": "new", "seed": 1}),
        ("resuming with seed=1", {"resume": "auto", "upload_to": url(), "run_dir": "new", "seed": 1}),
        ("That folder holds another run", {"resume": url(), "run_dir": unbroken.run_dir}),
        ("has no checkpoint step-5", {"resume": f"{url()}/checkpoints/step-5", "run_dir": "new"}),
    ]:
        with pytest.raises(Refusal, match=words):
            run(*job, **settings)
    assert contents("store") == stored and not Path("new").exists()

    # A small job may end before the uploader has seen step 4.
    shutil.copytree(first.run_dir / "checkpoints/step-4", "store/checkpoints/step-4", dirs_exist_ok=True)
    shutil.rmtree(first.run_dir)
    largest = max(Path("store/checkpoints/step-6").glob("*.safetensors"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[::-1])
    resumed = train("max_length.steps=9", "checkpoint.keep=1", resume=url(), slots=3)
    assert "does not match its checksum. Using step-4 instead" in capsys.readouterr().err
    assert summary("store")["checksum"] == unbroken.summary["checksum"] and summary("store")["world_size"] == 3
    assert [line["loss"] for line in records("store")] == [line["loss"] for line in records(unbroken.run_dir)]
    kept = {"step-9", f"step-{resumed.best_step}"}
    assert {path.name for path in Path("store/checkpoints").iterdir()} == kept
    assert {path.name for path in (resumed.run_dir / "checkpoints").iterdir()} == kept


def test_a_final_upload_that_fails_is_an_error_and_can_be_repeated(run, monkeypatch, capsys):
    def fail(*_):
        raise StoreError("the store is full")

    with monkeypatch.context() as patch:
        patch.setattr(Store, "upload", fail)
        result = run(Net(), "max_length.steps=2", upload_to=Path("store").absolute(), slots=1, grace_seconds=0)
    assert (result.status, result.exit_code, summary(result.run_dir)["status"]) == ("failed", 1, "completed")
    assert f"the store is full.\n  Nothing is lost: the local copy is in {result.run_dir}" in result.error
    assert main(result.error.rpartition("python -m launcher ")[2].split()) == 0
    assert summary("store") == summary(result.run_dir) and find_damage(Path("store/checkpoints/step-2")) is None
    assert main(["upload", "store/checkpoints"]) == 2 and "It has no config.yaml" in capsys.readouterr().err


@pytest.mark.parametrize(
    "overrides, words",
    [
        ("upload_to=bucket/run", "neither a URL nor an absolute path"),
        ("upload_to=s3:/bucket/run", "neither a URL nor an absolute path"),
        ("upload_to=s3://", "must name one folder"),
        ("upload_to=sftpp://127.0.0.1/run", "Did you mean sftp://?"),
        ("resume=nothing://bucket/run", "knows no protocol nothing://"),
        ("upload_to=http://127.0.0.1/bucket", "storage_options.endpoint_url"),
        ("upload_to=s3://key:hunter/22@bucket/run", "has a login that cannot be used"),
        ("upload_to=file:///dev/null/run", "The store cannot be used"),
        ("upload_to=file://run/store run_dir=run", "It overlaps with"),
        ("upload_to=file://other", "That URL holds other files"),
        ("resume=file://other", "There is no run at that URL"),
        ("upload_to=file://store script=other/train.py", "A script writes its own files"),
        ("upload_to=file://store storage_options=3", "It is a section"),
    ],
)
def test_a_url_that_cannot_work_is_refused_before_anything_is_made(overrides, words, capsys):
    Path("other").mkdir()
    Path("other/train.py").touch()
    assert main(overrides.split()) == 2
    printed = capsys.readouterr().err
    assert words in printed and "hunter" not in printed
    assert [str(path) for path in sorted(Path().rglob("*"))] == ["other", "other/train.py"]


def test_a_missing_extra_is_refused_with_the_pip_command(monkeypatch):
    def lacks_package(protocol):
        raise ImportError("Install s3fs to access S3")

    monkeypatch.setattr(fsspec, "get_filesystem_class", lacks_package)
    with pytest.raises(Refusal, match=r'pip install "amp-launcher\[s3\]"'):
        compose(Request(["upload_to=s3://bucket/run"]))


def test_credentials_are_not_saved_also_in_a_sweeps_url(monkeypatch):
    monkeypatch.setenv("STORE_PASSWORD", "hunter22")
    options = ["storage_options.key=hunter23", "storage_options.client_kwargs.aws_access_key_id=hunter24"]
    for login, saved in [("me:hunter22", "***"), ("me:${oc.env:STORE_PASSWORD}",) * 2]:
        config = compose(Request([f"upload_to='ftp://{login}@127.0.0.1/sweep/'", *options], job_folder="3")).config
        assert config.upload_to == "ftp://me:hunter22@127.0.0.1/sweep/3"
        assert f"ftp://{saved}@127.0.0.1/sweep/3" in to_yaml(config) and "hunter" not in to_yaml(config)


@pytest.mark.long
def test_each_job_of_a_sweep_has_its_own_place(capsys, monkeypatch):
    monkeypatch.setenv("STORE", url())
    words = [
        "-m",
        target("Net"),
        "seed=1,2",
        "device=cpu",
        "max_length.steps=2",
        "report=false",
        "upload_to=${oc.env:STORE}",
    ]
    assert main([*words, "hydra.sweep.dir=sweep"]) == 0
    checksums = [summary(f"sweep/{job}")["checksum"] for job in "01"]
    assert [summary(f"store/{job}")["checksum"] for job in "01"] == checksums and len(set(checksums)) == 2
    assert main([*words, "hydra.sweep.dir=second"]) == 2 and "holds another run" in capsys.readouterr().err
    assert main([*words, "hydra.sweep.dir=second", "resume=auto"]) == 0
    assert [event["step"] for event in records("second/1", "events.jsonl") if event["kind"] == "start"] == [0, 2]


@pytest.mark.long
def test_a_stop_signal_under_torchrun_uploads_the_last_step(cli, train):
    job = (target("Net"), *JOB, "report=false", f"upload_to={url()}", "resume=auto")
    process = cli.torchrun(2, "-m", "launcher", *job, "max_length.steps=100000", "run_dir=run")
    until(lambda: len(records("run")) > 2, 240)
    cli.processes(RANK="1")[0].send_signal(signal.SIGTERM)
    assert f"To resume on another machine: python -m launcher resume={url()}" in cli.finish(process)[1]
    steps = summary("store")["steps"]
    assert json.loads(Path(f"store/checkpoints/step-{steps}/manifest.json").read_text())["step"] == steps

    # Another machine goes on. The first then finds that the store is ahead of its folder.
    shutil.copytree("run", "behind")
    train(*job, f"max_length.steps={steps + 2}", "device=cpu", run_dir="other", slots=1)
    last = train(f"max_length.steps={steps + 3}", resume="behind")
    starts = [event["step"] for event in records("store", "events.jsonl") if event["kind"] == "start"]
    assert starts == [0, steps, steps + 2]
    assert last.summary["checksum"] == train(target("Net"), *JOB, f"max_length.steps={steps + 3}").summary["checksum"]
