"""`check -m`, which reads each file once and imports each recipe once."""

from pathlib import Path

from launcher import Refusal
from launcher.config.compose.composer import Request, compose
from launcher.config.hydra.files import reading_files_once
from launcher.launch.forkserver.client import warm_servers
from launcher.launch.plan import Plan
from launcher.sweep.check_many import check_together
from tests.toys import write_files

RECIPE = """
    import os
    from launcher.errors import refusal
    from launcher.recipes.mnist import Mnist

    with open("imports", "a") as file:
        print(os.environ.get("KIND"), file=file)

    class Picky(Mnist):
        def __init__(self, fault=None):
            if fault == "raise":
                raise KeyError("planted")
            if fault == "refuse":
                raise refusal("it", "It is planted.", "Leave it.")
            if fault == "exit":
                os._exit(1)
"""


def checked(*jobs):
    write_files({"picky.py": RECIPE})
    configs = (compose(Request(["recipe=picky.py:Picky", "device=cpu", *job.split()])).config for job in jobs)
    return check_together([Plan(config) for config in configs], warm_servers())


def test_jobs_share_one_import_unless_their_environment_differs():
    results = checked("seed=1", "seed=2 +env_set.KIND=b", "recipe.fault=refuse", "seed=4", "seed=5 +env_set.KIND=b")
    assert isinstance(results[2], Refusal) and "planted" in str(results.pop(2))
    assert [(plan.config.seed, plan.config.slots) for plan in results] == [(1, 1), (2, 1), (4, 1), (5, 1)]
    assert Path("imports").read_text().split() == ["None", "b"]


def test_a_job_that_fails_or_ends_the_process_is_left_to_its_own_check():
    results = checked("recipe.fault=raise", "seed=1", "recipe.fault=exit", "seed=2")
    assert [result is None for result in results] == [True, False, True, True]


def test_files_are_read_again_after_the_jobs_are_composed():
    def rate(*overrides):
        return compose(Request(["optimizer=mine", *overrides], config_dirs=[Path("conf")])).config.optimizer["lr"]

    write_files({"conf/optimizer/mine.yaml": "_target_: torch.optim.SGD\nlr: 1"})
    with reading_files_once():
        assert (rate("optimizer.lr=3"), rate()) == (3, 1)
        write_files({"conf/optimizer/mine.yaml": "_target_: torch.optim.SGD\nlr: 2"})
        assert rate() == 1
    assert rate() == 2
