"""Building the simulator: once, safely, and with a clear refusal where it cannot be built."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from launcher import Refusal
from launcher.simulated import build
from tests.toys import Toy

pytestmark = pytest.mark.simulated


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Makes a shell script the compiler, with an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def use(script):
        Path("compiler.sh").write_text(script)
        monkeypatch.setenv("CXX", f"sh {tmp_path / 'compiler.sh'}")

    return use


def test_of_several_starts_at_once_one_compiles_and_all_get_a_whole_library(compiler):
    compiler('while [ "$1" != -o ]; do shift; done; echo >> calls; printf half > "$2"; sleep 0.3; printf whole > "$2"')
    with ThreadPoolExecutor(4) as pool:
        libraries = list(pool.map(lambda _: build.build_library().read_text(), range(4)))
    assert libraries == ["whole"] * 4 and Path("calls").read_text() == "\n"


def test_each_torch_version_has_its_own_library(compiler, monkeypatch):
    compiler('while [ "$1" != -o ]; do shift; done; touch "$2"')
    first = build.build_library()
    monkeypatch.setattr(build, "_torch_version", lambda: {"__version__": "2.99.0", "git_version": "abc"})
    assert build.build_library() != first and first.exists()


def test_without_a_compiler_the_job_is_refused_and_leaves_no_folder(compiler, run, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(Refusal, match=r"(?s)none was found.*apt install g\+\+"):
        run(Toy(), device="simulated")
    assert list(Path().iterdir()) == []


def test_a_failed_build_names_the_error_and_is_tried_again(compiler):
    compiler("echo 'a.h:1: error: no C++20' >&2; exit 1")
    for _ in range(2):
        with pytest.raises(Refusal, match=r"error: no C\+\+20. All its output is in"):
            build.build_library()


def test_a_cache_that_cannot_be_written_is_refused(compiler):
    compiler("")
    Path("cache").write_text("a file")
    with pytest.raises(Refusal, match="Set XDG_CACHE_HOME"):
        build.build_library()


def test_a_cuda_build_of_torch_is_refused(monkeypatch):
    monkeypatch.setattr(build, "_torch_version", lambda: {"__version__": "2.13.0+cu130", "cuda": "13.0"})
    with pytest.raises(Refusal, match=r"(?s)2.13.0\+cu130 is built for real GPUs.*Install the CPU build"):
        build.build_library()


def test_a_process_that_has_imported_torch_is_told_how_to_start():
    code = "import sys; sys.modules['torch'] = sys; import launcher.simulated as s; s.install()"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stderr
    assert "python -m launcher script=FILE device=simulated" in error
