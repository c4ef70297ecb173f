"""The wheel, and the order of the layers."""

import ast
import graphlib
import importlib.util
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from launcher.distributed.accelerator import is_simulated
from tests.toys import summary

CHECKOUT = Path(__file__).parents[1]
LAYERS = """
    config runs reporting storage simulated distributed precision data model api parallel checkpoint optim engine
    checks build evaluation training launch inference sweep compare calibrate testing cli
""".split()  # noqa: SIM905
SHIPPED = {
    "launcher": "launcher",
    "conf": "launcher/conf",
    "recipes": "launcher/recipes",
    "hydra_plugins": "hydra_plugins",
}


@pytest.mark.long
def test_the_wheel_is_whole_and_runs_outside_the_checkout(cli, tmp_path):
    for name in SHIPPED:
        shutil.copytree(CHECKOUT / name, f"source/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, "source")
    files = {name: [path for path in Path("source", name).rglob("*") if path.is_file()] for name in SHIPPED}
    expected = {f"{SHIPPED[name]}/{path.relative_to(f'source/{name}')}" for name in SHIPPED for path in files[name]}
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "./source"], check=True, timeout=300)
    with zipfile.ZipFile(next(Path().glob("amp_launcher-*.whl"))) as wheel:
        assert expected - set(wheel.namelist()) == set()
        wheel.extractall("site")
    Path("where.py").write_text("import launcher.recipes; print(launcher.recipes.__file__)")
    installed = {"PYTHONPATH": str(tmp_path / "site")}
    assert cli("where.py", module=None, env=installed)[1].startswith(f"{tmp_path}/site/launcher/recipes")
    device = "simulated" if is_simulated() else "cpu"
    code, output = cli("-m", "slots=2", f"device={device}", "max_length.batches=2", "run_dir=sweep", env=installed)
    assert code == 0 and summary("sweep/0")["steps"] == 2 and summary("sweep/0")["device"] == device, output


def imports_of(source, package):
    """The dotted names that a module of `package` imports: in any form, in functions, and under TYPE_CHECKING."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names |= {f"{module}.{alias.name}" for alias in node.names}
    return {name for name in names if name.startswith("launcher.")}


def test_every_form_of_import_is_seen():
    source = "import launcher.cli.main\nif TYPE_CHECKING: from launcher import sweep\ndef f(): from ..runs import z"
    assert imports_of(source, "launcher.config") == {"launcher.cli.main", "launcher.sweep", "launcher.runs.z"}


@pytest.fixture(scope="module")
def imports():
    """Pairs of a module and one that it imports, each as the parts of its path. The package's own names load lazily."""
    paths = {path.relative_to(CHECKOUT).with_suffix("").parts: path for path in (CHECKOUT / "launcher").rglob("*.py")}
    pairs = []
    for module, path in paths.items():
        for name in imports_of(path.read_text(), ".".join(module[:-1])):
            parts = tuple(name.split("."))
            candidates = (parts, (*parts, "__init__"), parts[:-1], (*parts[:-1], "__init__"))
            pairs += [(module, found) for found in candidates if found in paths][:1]
    return [pair for pair in pairs if ("launcher", "__init__") not in pair and pair[0] != pair[1]]


def test_imports_point_up_the_layers(imports):
    assert {path.parent.name for path in CHECKOUT.glob("launcher/*/__init__.py")} == set(LAYERS)
    between_layers = [(a, b) for a, b in imports if a[1] in LAYERS and b[1] in LAYERS]
    assert [(a, b) for a, b in between_layers if LAYERS.index(a[1]) < LAYERS.index(b[1])] == []


def test_no_folder_has_an_import_circle_among_its_modules_and_subfolders(imports):
    graph = graphlib.TopologicalSorter()
    for a, b in imports:
        depth = next(place for place, (x, y) in enumerate(zip(a, b, strict=False), 1) if x != y)
        graph.add(".".join(a[:depth]), ".".join(b[:depth]))
    assert len(list(graph.static_order())) > 200  # A circle raises an error that names it.


def test_only_the_accelerator_and_the_capture_call_cuda():
    files = [path for path in (CHECKOUT / "launcher").rglob("*.py") if path.parent.name != "simulated"]
    calling = {path.name for path in files if re.search(r"(?<!`)torch\.(backends\.)?cuda\.\w", path.read_text())}
    assert calling == {"accelerator.py", "cuda.py"}


def test_the_fork_server_does_not_import_hydra():
    code = "import sys, launcher.launch.elastic.agent, launcher.launch.worker; print('hydra' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120) == "False\n"


def test_the_launchers_own_process_starts_without_the_large_libraries():
    code = "import sys, launcher.cli.train, launcher.launch.start; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).strip() == "set()"
