"""Jobs on a real S3 server, moto's, which each test starts for itself."""

import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from tests.toys import Net, column, free_port, records, target, until

s3fs = pytest.importorskip("s3fs")
moto_server = pytest.importorskip("moto.server")
serving = pytest.importorskip("werkzeug.serving")

pytestmark = pytest.mark.long

URL = "s3://bucket/run"
JOB = ("recipe.dropout=0.2", "global_batch_size=8", "micro_batch_size=2", "reproducible=true", "report=false")
ENDLESS = ("checkpoint.every=5", "recipe.pause=0.02", "max_length.steps=100000", f"upload_to={URL}")


class Heavy(Net):
    """While the file `heavy` exists, its checkpoints have a file so large that it is uploaded in parts."""

    def state_dict(self):
        return {"load": torch.zeros(101 * 2**20 * Path("heavy").exists(), dtype=torch.uint8)}

    def load_state_dict(self, state):
        assert not len(state["load"])


@pytest.fixture
def server(monkeypatch):
    """A server with a bucket. It never answers a request for the second part of a file, and sets `is_stuck` then."""
    application, ended = moto_server.DomainDispatcherApplication(moto_server.create_backend_app), threading.Event()

    def answer(request, respond):
        if "partNumber=2" in request["QUERY_STRING"]:
            server.is_stuck = True
            ended.wait()
            raise ConnectionResetError
        return application(request, respond)

    server = serving.make_server("127.0.0.1", 0, answer, threaded=True)
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint := f"http://127.0.0.1:{server.port}")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    server.is_stuck = False
    server.files = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False, skip_instance_cache=True)
    server.files.mkdir("bucket")
    yield server
    ended.set()
    server.files.rm("bucket", recursive=True)  # All of moto's servers in a process share their buckets.
    server.shutdown()


def test_storage_options_reach_the_client(server, train, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    options = {"endpoint_url": f"http://127.0.0.1:{server.port}"}
    run = train(Net(), "max_length.steps=1", upload_to=URL, storage_options=options, slots=1)
    assert server.files.cat("bucket/run/model.safetensors") == (run.run_dir / "model.safetensors").read_bytes()


def test_a_job_that_is_killed_in_mid_upload_goes_on_from_the_checkpoint_before(server, cli, train, toys_on_path):
    def stored_steps():
        manifests = server.files.glob("bucket/run/checkpoints/*/manifest.json")
        return [int(Path(name).parent.name.removeprefix("step-")) for name in manifests]

    recipe = f"recipe={__file__}:Heavy"
    job = cli.start(recipe, *JOB, *ENDLESS, "device=cpu", "slots=1", "run_dir=run")
    until(stored_steps, 240)
    Path("heavy").touch()
    until(lambda: server.is_stuck)
    Path("heavy").unlink()
    step = len(records("run"))
    until(lambda: len(records("run")) > step + 10)  # No step waits for the store.
    job.kill()
    assert not cli.leftovers()
    shutil.rmtree("run")
    (unfinished,) = server.files.list_multipart_uploads("bucket")
    saved = max(stored_steps())
    assert int(Path(unfinished["Key"]).parent.name.removeprefix("step-")) > saved

    length = f"max_length.steps={saved + 3}"
    resumed, unbroken = train(length, resume=URL), train(recipe, *JOB, length, slots=1)
    assert [event["step"] for event in records(resumed.run_dir, "events.jsonl") if "step" in event] == [0, saved]
    assert resumed.summary["checksum"] == unbroken.summary["checksum"] and resumed.metrics() == unbroken.metrics()
    assert server.files.cat("bucket/run/model.safetensors") == (unbroken.run_dir / "model.safetensors").read_bytes()
    assert not server.files.list_multipart_uploads("bucket")
    assert len(server.files.ls("bucket/run/checkpoints")) == len(stored_steps()) == 2


@contextmanager
def server_on(host, endpoint):
    """A server in a network namespace. Yields its log, which has a line for each request."""
    command = [*host, sys.executable, "-m", "moto.server", "-H", "10.77.0.1", "-p", endpoint.rpartition(":")[2]]
    log = Path("server.log")
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            until(lambda: "Running on" in log.read_text())
            request = f"import urllib.request as u; u.urlopen(u.Request('{endpoint}/bucket', method='PUT'))"
            subprocess.run([*host, sys.executable, "-c", request], check=True)
            yield log
        finally:
            process.kill()


@pytest.mark.timeout(600)
def test_two_nodes_without_a_shared_folder_survive_the_loss_of_each_with_its_disk(two_hosts, cli, train, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint := "http://10.77.0.1:5000")
    job = (target("Net"), *JOB, "validate.every=10", "shard_optimizer=true", "amp.level=O1")
    words = (*job, *ENDLESS, "nodes=2", "slots=2", "max_restarts=1", "device=cpu", "resume=auto", "run_dir=disk/run")
    Path("disk").mkdir()

    def start(node, host):
        """Each node has its own folder mounted on `disk`."""
        Path(f"disk-{node}").mkdir(exist_ok=True)
        prefix = (*two_hosts[node - 1], "sh", "-c", f'mount --bind disk-{node} disk && exec "$@"', "sh")
        return cli.start(*words, f"rendezvous=10.77.0.{host}:29400", prefix=prefix, env={"NODE": str(node)})

    def lose(node, process):
        process.kill()
        until(lambda: not cli.processes(NODE=str(node)))
        shutil.rmtree(f"disk-{node}")

    def starts(node):
        return [event["step"] for event in records(f"disk-{node}/run", "events.jsonl") if event["kind"] == "start"]

    def uploads():
        return sum("PUT" in line and "manifest.json" in line for line in log.read_text().splitlines())

    def uploads_after_start(number, node):
        until(lambda: len(starts(node)) == number, 240)
        before = uploads()
        until(lambda: uploads() > before + 3 and len(records(f"disk-{node}/run")) > starts(node)[-1] + 12)

    with server_on(two_hosts[0], endpoint) as log:
        first, second = start(1, host=1), start(2, host=1)
        uploads_after_start(1, node=1)
        assert [path.name for path in Path("disk-2/run").iterdir()] == ["this-node"]
        lose(2, second)
        second = start(2, host=1)
        uploads_after_start(2, node=1)

        lose(1, first)
        assert cli.finish(second)[0] == 1
        first, second = start(1, host=2), start(2, host=2)
        uploads_after_start(3, node=2)
        second.send_signal(signal.SIGTERM)
        for code, output in map(cli.finish, (first, second)):
            assert code == 143 and f"To resume: python -m launcher resume={URL} nodes=2" in output

    assert 0 == starts(2)[0] < starts(2)[1] < starts(2)[2] and not any(Path("disk").iterdir())
    length = f"max_length.steps={records('disk-2/run')[-1]['step'] + 1}"
    resumed, unbroken = train(length, "upload_to=null", resume="disk-2/run"), train(*job, length)
    assert resumed.summary["checksum"] == unbroken.summary["checksum"]
    assert column(resumed, "loss") == column(unbroken, "loss")
