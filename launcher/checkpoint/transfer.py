"""Checkpoint files between rank 0 and the nodes that cannot see its run folder.

Those ranks send their files to rank 0 when they save, and get a copy of a checkpoint when they load. So the run folder
is always complete, and a node that is lost takes nothing with it. The threads that write a checkpoint may run no
collectives, so this has connections of its own.
"""

import errno
import hmac
import json
import os
import secrets
import shutil
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

import torch.distributed as dist

from launcher.distributed.context import Context
from launcher.errors import TrainingError
from launcher.runs import checkpoints
from launcher.runs.folder import CHECKPOINTS, Record, is_node_folder, sync, writing
from launcher.runs.ownership import FolderToken

_CHUNK, _MAX_LINE = 1 << 22, 1 << 20
_NO_ROUTE = (errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN)


class FileTransfer:
    """One rank's end. `is_remote` if it has only its node's own folder. There, local rank 0 `keeps_copies`."""

    def __init__(self, context: Context, token: FolderToken, is_remote: bool, address: str) -> None:
        """All ranks must call it. `address` is that of rank 0."""
        self._token, self.is_remote = token, is_remote
        self.keeps_copies = is_remote and os.environ["LOCAL_RANK"] == "0"
        self._listener: socket.socket | None = None
        self._address, self._key = context.run_on_rank_0(lambda: self._listen(address))

    @classmethod
    def if_needed(cls, context: Context, token: FolderToken) -> "FileTransfer | None":
        """None if all ranks see the run folder. All ranks must call it."""
        is_remote = context.rank > 0 and is_node_folder(token.locate())
        # A machine may resolve its own name to a loopback address, so another node says where it reaches rank 0.
        address = next(filter(None, context.gather(is_remote and _resolve(os.environ["MASTER_ADDR"]))), None)
        return cls(context, token, is_remote, address) if address else None

    def close(self) -> None:
        if self._listener:
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()
        with suppress(TrainingError):
            self.drop_copies()

    def _path(self, *names: str) -> Path:
        return self._token.locate().joinpath(CHECKPOINTS, *names)

    # On a remote rank

    def drop_copies(self) -> None:
        if self.keeps_copies:
            shutil.rmtree(self._path(), ignore_errors=True)

    def send(self, folder: str, name: str) -> None:
        """Moves a file into the folder of the same name on rank 0, and returns once it is on that disk."""
        path = self._path(folder, name)
        with path.open("rb") as file, self._request("put", folder, name, path.stat().st_size) as stream:
            shutil.copyfileobj(file, stream, _CHUNK)
            stream.flush()
            _read_answer(stream)
        path.unlink()

    def names_in(self, folder: str) -> list[str] | None:
        """The files in one of rank 0's checkpoint folders. None if it has no such folder."""
        with self._request("list", folder) as stream:
            return _read_answer(stream)["names"]

    def fetch(self, checkpoint: str) -> None:
        """Copies a checkpoint to this node, if this rank keeps the copies."""
        if not self.keeps_copies:
            return
        with writing(copy := self._path(checkpoint)):
            shutil.rmtree(copy, ignore_errors=True)
            copy.mkdir(parents=True)
            for name in self.names_in(checkpoint) or ():
                with (copy / name).open("wb") as file, self._request("get", checkpoint, name) as stream:
                    file.writelines(_chunks(stream, _read_answer(stream)["bytes"]))
        if damage := checkpoints.find_damage(copy):
            raise TrainingError(f"The copy of the checkpoint in {copy} on {socket.gethostname()} is damaged: {damage}.")

    @contextmanager
    def _request(self, action: str, folder: str, name: str = "", size: int = 0) -> Iterator[BinaryIO]:
        try:
            with socket.create_connection(self._address) as connection, _stream_of(connection) as stream:
                _write_line(stream, {"key": self._key, "action": action, "folder": folder, "name": name, "bytes": size})
                yield stream
        except OSError as error:
            if not isinstance(error, ConnectionError | TimeoutError) and error.errno not in _NO_ROUTE:
                raise
            # This follows from the loss of rank 0, after which a restart can help.
            raise dist.DistNetworkError(f"Connection was likely closed by rank 0: {error}") from None

    # On rank 0

    def _listen(self, address: str) -> tuple[tuple[str, int], str]:
        self._key = secrets.token_hex(16)
        try:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            self._listener = listener = socket.create_server((address, 0), family=family, backlog=4096)
        except OSError as error:
            raise TrainingError(f"Rank 0 cannot listen at {address} for checkpoint files: {error.strerror}.") from None

        def accept() -> None:
            with suppress(OSError):
                while True:
                    threading.Thread(target=self._serve, args=listener.accept()[:1], daemon=True).start()

        threading.Thread(target=accept, name="checkpoint files", daemon=True).start()
        return (address, listener.getsockname()[1]), self._key

    def _serve(self, connection: socket.socket) -> None:
        with suppress(OSError, ValueError, KeyError, TypeError), connection, _stream_of(connection) as stream:
            request = json.loads(stream.readline(_MAX_LINE))
            if hmac.compare_digest(request["key"], self._key):
                try:
                    self._answer(stream, request)
                except TrainingError as error:
                    _write_line(stream, {"error": str(error)})

    def _answer(self, stream: BinaryIO, request: Record) -> None:
        folder, name = Path(request["folder"]).name, Path(request["name"]).name
        if request["action"] == "put":
            self._receive(stream, folder, name, request["bytes"])
        elif request["action"] == "list":
            names = None
            with suppress(FileNotFoundError):
                names = [path.name for path in self._path(folder).iterdir() if path.is_file()]
            _write_line(stream, {"names": names})
        else:
            with self._path(folder, name).open("rb") as file:
                _write_line(stream, {"bytes": os.fstat(file.fileno()).st_size})
                shutil.copyfileobj(file, stream, _CHUNK)

    def _receive(self, stream: BinaryIO, folder: str, name: str, size: int) -> None:
        chunks = _chunks(stream, size)
        try:
            with writing(path := self._path(folder, name)), suppress(FileNotFoundError):
                # Without its folder, the save has been given up, and the rank that has failed raises its error.
                with path.open("wb") as file:
                    file.writelines(chunks)
                sync(path)
        finally:
            # The sender reads the answer only after it has sent all.
            for _ in chunks:
                pass
        _write_line(stream, {})


def _resolve(host: str) -> str:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def _stream_of(connection: socket.socket) -> BinaryIO:
    return cast(BinaryIO, connection.makefile("rwb"))


def _write_line(stream: BinaryIO, message: Record) -> None:
    stream.write(json.dumps(message).encode() + b"\n")
    stream.flush()


def _read_answer(stream: BinaryIO) -> Record:
    if not (line := stream.readline(_MAX_LINE)).endswith(b"\n"):
        raise ConnectionError("it gave no answer")
    if "error" in (answer := json.loads(line)):
        raise TrainingError(f"On the node of rank 0: {answer['error']}")
    return answer


def _chunks(stream: BinaryIO, size: int) -> Iterator[bytes]:
    while size:
        if not (chunk := stream.read(min(size, _CHUNK))):
            raise ConnectionError("a file was cut off")
        size -= len(chunk)
        yield chunk
