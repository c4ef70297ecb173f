import gc
import itertools
import os
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest
import torch

from launcher.config.cluster import Cluster
from launcher.config.compose.composer import compose
from launcher.distributed.accelerator import is_simulated
from launcher.launch.forkserver import client
from launcher.launch.plan import Plan
from launcher.launch.simulation import SHARE_GPUS
from launcher.launch.start import make_request, run_warm
from launcher.reporting.terminal import Display
from launcher.testing.plugin import record_sharing

CHECKOUT = Path(__file__).parents[1]
pytest_plugins = ["pytester", "tests.skips"]
# Otherwise sharded jobs would start a fork server of their own.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "0")
# A worker imports its recipe's test file, and so pytest. This way only the fork server pays for that, once.
client._SERVE = client._SERVE.replace("from launcher", "import pytest; from launcher")  # noqa: SLF001


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked `long`, as .ci/run does")


def lacks_gpus(item):
    marker = item.get_closest_marker("gpus")
    return marker is not None and torch.cuda.device_count() < marker.args[0]


def pytest_collection_modifyitems(config, items):
    if not config.getoption("long"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]
    for item in items:
        marks = list(item.iter_markers("gpus"))
        may_share = config.getoption("share_gpus") and all(mark.kwargs.get("shared", True) for mark in marks)
        if lacks_gpus(item) and not (may_share and torch.cuda.device_count()):
            item.add_marker(pytest.mark.skip(reason=f"needs {marks[0].args[0]} CUDA device(s)"))
        if item.get_closest_marker("simulated") and not is_simulated():
            item.add_marker(pytest.mark.skip(reason="needs simulated GPUs, and so the CPU build of torch"))


def pytest_collection_finish():
    """The libraries that are loaded by now stay, so later garbage collections need not walk through them."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call():
    """With a torch that is too old for `shard_model`, a test that is refused for this reason is skipped."""
    try:
        return (yield)
    except Exception as error:
        if torch.__version__ < (2, 13) and "Before torch 2.13, FSDP2" in str(error):
            pytest.skip("shard_model needs torch 2.13")
        raise


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """No test writes into the checkout, or sees the cluster that the suite itself may run on."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def shared_gpus(request, monkeypatch):
    """With `--share-gpus`, a test marked `gpus(n)` also runs on fewer GPUs. `gpus(n, shared=False)` is skipped."""
    if lacks_gpus(request.node):
        monkeypatch.setenv(SHARE_GPUS, "1")
        record_sharing(request.node)


@pytest.fixture
def one_thread():
    """For small ops in the test's own process. On a busy machine, several threads make them many times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def toys_on_path(monkeypatch):
    """Lets a recipe that a test writes import `tests.toys` in a real command."""
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT), prepend=os.pathsep)


@pytest.fixture
def run(tmp_path):
    """Like `launcher.train` on real workers, but on 2 CPU slots by default, and a failure is a result."""
    numbers = itertools.count(1)

    def run(recipe=None, *overrides, **settings):
        typed = {text.partition("=")[0] for text in overrides}
        defaults = {"slots": 2, "device": "cpu", "report": False, "timeout": 120, "startup_timeout": 240}
        if "resume" not in settings:
            defaults["run_dir"] = tmp_path / f"run-{next(numbers)}"
        settings = {key: value for key, value in defaults.items() if key not in typed} | settings
        request, packed = make_request(recipe, overrides, settings, Cluster())
        return run_warm(Plan(compose(request).config, packed_recipe=packed), Display())

    return run


@pytest.fixture
def train(run):
    """`run` for a job that must complete."""

    def train(*arguments, **settings):
        result = run(*arguments, **settings)
        assert result.status == "completed", result.error
        return result

    return train


@pytest.fixture
def toy(train):
    """Trains a `Toy` with plain SGD at rate 1, on its examples in their order."""

    def toy(recipe, *overrides, **settings):
        return train(recipe, "optimizer=sgd", "optimizer.lr=1", "shuffle=false", *overrides, **settings)

    return toy


@pytest.fixture
def two_hosts():
    """Command prefixes for two namespaces of the test's own, at 10.77.0.1 and .2, which reach nothing else."""
    names = [f"amp-{uuid.uuid4().hex[:8]}-{side}" for side in "ab"]
    if not shutil.which("ip"):
        pytest.skip("network namespaces need iproute2")

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True, capture_output=True)

    try:
        try:
            for name in names:
                ip(f"netns add {name}")
            ip(f"link add link0 netns {names[0]} type veth peer name link0 netns {names[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.decode().strip()}")
        for number, name in enumerate(names, 1):
            for line in (f"addr add 10.77.0.{number}/24 dev link0", "link set link0 up", "link set lo up"):
                ip(f"-n {name} {line}")
        yield [("ip", "netns", "exec", name) for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True, check=False)


class Commands:
    """Real command lines. Every process that they start carries a mark, by which leftovers are found."""

    def __init__(self):
        self.mark = uuid.uuid4().hex
        self.started = []

    def start(self, *words, env=None, prefix=(), module="launcher"):
        environment = {**os.environ, "TEST_MARK": self.mark, "CUDA_VISIBLE_DEVICES": "", **(env or {})}
        command = [*prefix, sys.executable, *(["-m", module] if module else []), *map(str, words)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.started.append(subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes))
        return self.started[-1]

    def finish(self, process, timeout=180):
        """The exit status and the output."""
        output = process.communicate(timeout=timeout)[0]
        return process.returncode, output

    def __call__(self, *words, **options):
        return self.finish(self.start(*words, **options))

    def torchrun(self, slots, *words, **options):
        placing = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        return self.start(*placing, f"--nproc-per-node={slots}", *words, module="torch.distributed.run", **options)

    def processes(self, **variables):
        """The live processes of this test's commands, or only those that have these environment variables."""
        found, wanted = [], {"TEST_MARK": self.mark, **variables}
        for process in psutil.process_iter():
            try:
                if wanted.items() <= process.environ().items() and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
            except psutil.Error:
                pass
        return found

    def leftovers(self):
        deadline = time.monotonic() + 10
        while self.processes() and time.monotonic() < deadline:
            time.sleep(0.05)
        return self.processes()


@pytest.fixture
def cli():
    commands = Commands()
    yield commands
    for process in commands.started:
        process.kill()
        process.stdout.close()
        process.wait()
    for process in commands.leftovers():
        process.kill()
