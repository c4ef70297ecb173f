"""Several copies of one run, and the store that they share."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from launcher import Refusal
from launcher.cli.main import main
from launcher.object_store import Store
from launcher.storage.mirror import Downloaded, Mirror, PlaceTaken
from tests.storage.test_jobs import contents, url
from tests.toys import Net, summary

JOB = (f"recipe={__name__}:Stops", "slots=1", "global_batch_size=8", "max_length.steps=4")


class Stops(Net):
    def after_step(self, model, result):
        if os.path.exists(f"stop-{self.progress.step}"):
            os.unlink(f"stop-{self.progress.step}")
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("is_auto", [False, pytest.param(True, marks=pytest.mark.long)])
def test_an_old_copy_goes_on_with_the_stores_own_config(run, train, capsys, is_auto):
    Path("stop-1").touch(), Path("stop-4").touch()
    run(*JOB, run_dir="old", upload_to=url())
    assert run("max_length.steps=7", resume=url(), run_dir="new", slots=1).status == "stopped"
    if is_auto:
        train(*JOB, run_dir="old", upload_to=url(), resume="auto")
    else:
        train(resume="old", slots=1)
    assert (summary("store")["status"], summary("store")["steps"]) == ("completed", 7)
    assert "other settings, which are kept: max_length" in capsys.readouterr().err


@pytest.mark.long
def test_a_copy_that_has_diverged_is_refused(run, train, capsys):
    Path("stop-1").touch()
    run(*JOB, run_dir="one", upload_to=url())
    shutil.copytree("one", "copy")
    train(resume="one", slots=1)
    stored = contents("store")
    for steps in (3, 4, 5):
        train("upload_to=null", "amp=bf16", f"max_length.steps={steps}", resume="copy", slots=1)
        assert main(["upload", "copy", f"upload_to={url()}"]) == 2 and "has diverged" in capsys.readouterr().err
        weights = Path("copy/model.safetensors").read_bytes()
        with pytest.raises(Refusal, match="has diverged"):
            run(resume="copy", upload_to=url())
        assert Path("copy/model.safetensors").read_bytes() == weights
    # This is all that stands in its way if the store was down at the start.
    with pytest.raises(PlaceTaken, match="trained differently"):
        Mirror(Store(url(), {}), Path("copy").absolute, 2, Downloaded()).update(is_final=True)
    assert contents("store") == stored
    train("upload_to=null", "max_length.steps=9", "checkpoint.every=1", resume="one", slots=1)
    assert main(["upload", "one", f"upload_to={url()}"]) == 0 and summary("store")["steps"] == 9
