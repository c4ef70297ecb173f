"""The docs' examples run, and their tables are the code's."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from launcher.config.rules import RULES
from launcher.config.schema import Config, flatten
from tests.toys import distance

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


def page(name):
    return (CHECKOUT / "docs" / f"{name}.md").read_text()


def blocks(name, language="python"):
    return [code for kind, code in re.findall(r"^```(\w*)\n(.*?)^```", page(name), re.S | re.M) if kind == language]


def test_every_key_and_rule_is_documented():
    text = page("config") + page("precision").replace("`, `.", "`, `amp.ops.").replace("and `.", "and `amp.ops.")
    assert [key for key in flatten(Config()) if not re.search(rf"`{re.escape(key)}[`=]", text)] == []
    rows = re.findall(r"^\| `([\w-]+)` \| .* \| (.*) \|$", page("config").partition("## Refusals")[2], re.M)
    assert rows == [(rule.name, rule.why) for rule in RULES]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_hand_written_loop_gives_the_launchers_bits_and_resumes(train, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (loop,) = blocks("own-code")
    Path("loop.py").write_text(loop)
    same = re.search(r"bit-identical to those of\s`python -m launcher (.*?)`", page("own-code"))[1]
    expected = train(*same.split()).state_dict()
    for first_line in ("1 ", "5 "):
        run = train("script=loop.py")
        assert (run.run_dir / "logs/rank-0.log").read_text().startswith(first_line)
        assert distance(load_file("model.safetensors"), expected) == 0
    assert len(loop.splitlines()) < 30


def test_moving_from_a_torchrun_script_keeps_the_weights(train):
    for name, code in zip(("train.py", "line.py"), blocks("migrating"), strict=True):
        Path(name).write_text(code)
    as_script, as_recipe, _ = (shlex.split(command)[3:] for command in blocks("migrating", ""))
    train(*as_script)
    assert distance(train(*as_recipe).state_dict(), torch.load("model.pt")) < 1e-6


def test_the_testing_example(pytester):
    pytester.makepyfile(blocks("testing")[0])
    pytester.runpytest_subprocess(timeout=300).assert_outcomes(passed=3, skipped=1)


def test_the_comparer_example(monkeypatch):
    from launcher.compare import ModelComparer

    compared, compare = [], ModelComparer.compare
    monkeypatch.setattr(ModelComparer, "compare", lambda self, **kw: (compare(self, **kw), compared.append(self)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    exec(blocks("compare")[0], {})
    assert [len(next(iter(each.largest_errors.values()))) > 0 for each in compared] == [True, True]
