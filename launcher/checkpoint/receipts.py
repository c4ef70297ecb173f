"""How the threads that write a checkpoint tell each other that they are done.

Only the training thread may run collectives, and a node may not see the disks of the others. So the receipts go through
the key-value store of the process group.
"""

import json
from typing import Any

import torch.distributed as dist

from launcher.distributed.context import Context
from launcher.runs.folder import Record


class Receipts:
    """The receipts of one save, which has a unique `name`. Each rank posts one."""

    def __init__(self, name: str, context: Context) -> None:
        self._rank, self._size = context.rank, context.size
        world: Any = dist.group.WORLD
        self._store = dist.PrefixStore(
            f"checkpoint/{name}", world.get_group_store() if self._size > 1 else dist.HashStore()
        )

    def post(self, files: Record | None) -> None:
        """`files` has the size and checksum of each file that this rank has written, or is None if it failed."""
        self._store.set(str(self._rank), json.dumps(files))
        self._store.add("count", 1)

    def collect(self) -> list[Record | None] | None:
        """The receipts by rank, or None if some are not there yet."""
        if self._store.add("count", 0) < self._size:
            return None
        return [json.loads(text) for text in self._store.multi_get([str(rank) for rank in range(self._size)])]

    def remove(self) -> None:
        """Frees their memory in the store, once no rank reads them any more."""
        for key in (str(self._rank), *(["count"] if self._rank == 0 else [])):
            self._store.delete_key(key)
