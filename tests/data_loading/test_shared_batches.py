"""The memory in which loader workers pass their batches."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from launcher.data.prefetch import map_ahead

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
without_names = pytest.mark.skipif(torch.__version__ < (2, 12), reason="torch 2.11 shares tensors in /dev/shm")

TABLE = torch.arange(1000)
# Torch's collate allocates shared memory itself. Other tensors are moved there when they are sent.
BATCHES = {
    "collated": lambda number: default_collate([torch.full((3,), number)] * 2),
    "numpy": lambda number: torch.from_numpy(np.arange(4) + number),
    "slice": lambda number: TABLE[number::100],
}


def file_of(tensor):
    """The inode and the path of the mapping that holds the tensor."""
    with open("/proc/self/maps") as mappings:
        for line in mappings:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            if start <= tensor.data_ptr() < end:
                return tuple(line.split()[4:6])


@without_names
@pytest.mark.parametrize("make", BATCHES.values(), ids=BATCHES)
def test_a_batch_is_in_a_file_that_a_killed_worker_cannot_leave_behind(make):
    batches = list(map_ahead(make, range(3), workers=1, pin=False))
    assert [batch.tolist() for batch in batches] == [make(number).tolist() for number in range(3)]
    assert {file_of(batch)[1] for batch in batches} == {"/memfd:amp-launcher"}


def test_a_tensor_whose_slices_are_sent_is_copied_once():
    batches = list(map_ahead(BATCHES["slice"], range(3), workers=1, pin=False))
    assert len({file_of(batch) for batch in batches}) == 1


def test_empty_and_full_batches_leave_no_descriptor_open():
    def make(_):
        return default_collate([(torch.ones(0), torch.ones(2))] * 2), torch.ones(2), len(os.listdir("/proc/self/fd"))

    batches = list(map_ahead(make, range(100), workers=1, pin=False))
    assert batches[-1][0][0].shape == (2, 0) and batches[-1][2] < batches[0][2] + 20


LARGE_BATCHES = """
import sys, torch, launcher

torch.multiprocessing.set_sharing_strategy(sys.argv[1])
with launcher.join("cpu") as team:
    for options in ({}, {"collate": torch.stack}):
        try:
            list(launcher.Loader([torch.zeros(2**20)] * 20, team, global_batch_size=20, workers=1, **options))
            print("read 80 MB")
        except launcher.TrainingError as error:
            print(error)
"""


def read_as_in_docker(strategy):
    # A mount namespace gives this one command the /dev/shm that Docker gives by default.
    command = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    done = subprocess.run([*command, sys.executable, "-c", LARGE_BATCHES, strategy], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.stdout


@pytest.mark.long
@without_names
def test_batches_may_be_larger_than_dev_shm():
    assert read_as_in_docker("file_descriptor").count("read 80 MB") == 2


@pytest.mark.long
def test_too_little_shared_memory_is_named_with_the_fix():
    said = read_as_in_docker("file_system")
    assert said.count("which has 64 MB here") == said.count("--shm-size") == 2
