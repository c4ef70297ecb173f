"""The wheel, and the order of the layers."""

import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.toys import summary

CHECKOUT = Path(__file__).parents[1]
LAYERS = [
    "config",
    "runs",
    "distributed",
    "precision",
    "data",
    "parallel",
    "training",
    "launch",
    "sweep",
    "compare",
    "testing",
    "cli",
]
SHIPPED = {
    "launcher": "launcher",
    "conf": "launcher/conf",
    "recipes": "launcher/recipes",
    "hydra_plugins": "hydra_plugins",
}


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
    code, output = cli("-m", "slots=2", "max_length.batches=2", "run_dir=sweep", env=installed)
    assert code == 0 and summary("sweep/0")["steps"] == 2, output


def test_imports_point_up_the_layers():
    for place, layer in enumerate(LAYERS):
        for path in (CHECKOUT / "launcher" / layer).rglob("*.py"):
            modules = [
                node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)
            ]
            used = {module.split(".")[1] for module in modules if module.startswith("launcher.")}
            assert used.isdisjoint(LAYERS[place + 1 :]), path
