import os
import time
from pathlib import Path

from tests.toys import Net, same_weights


class FirstForkHangs(Net):
    """Its first loader process never gets to its own code, as if it waited for a lock."""

    def dataset(self, split):
        def hang():
            if not Path("hung").exists():
                Path("hung").write_text(str(os.getpid()))
                time.sleep(1000)

        os.register_at_fork(after_in_child=hang)
        return super().dataset(split)


def test_a_loader_process_that_hangs_in_the_fork_is_replaced(train):
    job = {"slots": 1, "global_batch_size": 25, "loader.workers": 1, "startup_timeout": 60}
    assert same_weights(train(FirstForkHangs(), **job), train(Net(), **job))
    assert Path("hung").exists()
