"""A process that fetches micro-batches to order, and the trainer's handle on it.

`multiprocessing` would run the user's `__main__` again to spawn one, and refuses to start one from a daemon process.
"""

import fcntl
import gc
import io
import os
import pickle
import queue
import select
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn, Self

import psutil
import torch
from torch import Tensor

from regrow.base.errors import InputError, RunError
from regrow.base.shipping import ship
from regrow.base.wire import pack, unpack
from regrow.engine.batches import Batches, MicroBatch
from regrow.parallel.signals import stop_signals_blocked

_LENGTH = struct.Struct("q")
_ORDER = struct.Struct("qq")
_POLL_SECONDS = 0.2
_SPAWNED = f"import sys; sys.path[:] = sys.argv[3:]; import {__name__} as m; m.serve(*map(int, sys.argv[1:3]))"


@dataclass
class Worker:
    """The trainer's end. Micro-batches come back in the order in which they were asked for.

    A worker keeps the stop signals blocked for life, so it goes on loading while the trainer finishes its step.
    """

    pid: int
    line: socket.socket
    status: int | None = None

    @classmethod
    def fork(cls, batches: Batches) -> Self:
        mine, theirs = _new_line()
        parent = os.getpid()
        sys.stdout.flush()
        sys.stderr.flush()
        with theirs, stop_signals_blocked():
            if not (pid := os.fork()):
                serve(theirs.detach(), parent, batches)
        return cls(pid, mine)

    @classmethod
    def spawn(cls) -> Self:
        """A fresh interpreter, which waits to be sent `pickled_for_spawn(batches)`."""
        mine, theirs = _new_line()
        theirs.set_inheritable(True)
        command = [sys.executable, "-c", _SPAWNED, str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)]
        with theirs, stop_signals_blocked():
            return cls(os.posix_spawn(sys.executable, command, os.environ), mine)

    def send(self, message: bytes) -> None:
        with suppress(ConnectionError):  # `receive` reports the death, once the batches sent before it are used up
            _send(self.line, memoryview(message))

    def order(self, step: int, micro: int) -> Self:
        self.send(_ORDER.pack(step, micro))
        return self

    def receive(self) -> MicroBatch | Exception:
        """The next micro-batch, or what fetching it raised."""
        try:
            self._await_reply()
            return unpack(_receive(self.line))
        except (EOFError, ConnectionError):
            self._reap(0)
            raise RunError(
                f"a loader worker (process {self.pid}) {_describe(self.status or 0)}; if memory ran out, lower "
                "layout.workers or layout.prefetch, and otherwise look for the cause with layout.workers 0"
            ) from None

    def end(self) -> None:
        if self.status is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)  # it holds nothing worth keeping, and may be stuck in a user's code
            self._reap(0)
        self.line.close()

    def _await_reply(self) -> None:
        """The line alone would not tell of a death if the worker has left children that hold it open."""
        ready = select.poll()
        ready.register(self.line, select.POLLIN)
        while not ready.poll(_POLL_SECONDS * 1000):
            if self.status is not None:
                raise EOFError
            self._reap(os.WNOHANG)

    def _reap(self, options: int) -> None:
        if self.status is None:
            try:
                pid, status = os.waitpid(self.pid, options)
                self.status = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # the program ignores SIGCHLD, so the system has reaped it
                self.status = 1


def pickled_for_spawn(batches: Batches) -> bytes:
    try:
        ship((batches, torch.get_default_dtype()), pickled := io.BytesIO())
        return pickled.getvalue()
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"the data set or its collate cannot be sent to spawned loader workers ({error}); "
            "leave that out of its pickled state, or set layout.worker_start to fork, or layout.workers to 0"
        ) from error


def serve(descriptor: int, parent: int, batches: Batches | None = None) -> NoReturn:
    """The worker's whole life. It never returns, since in a fork the code above it is the trainer's."""
    try:
        torch.set_num_threads(1)  # in a fork, the OpenMP threads that PyTorch would wait for are gone
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
        line = socket.socket(fileno=descriptor)
        line.set_inheritable(False)
        line.settimeout(None)
        if batches is None:
            batches, dtype = pickle.loads(_receive(line).numpy().data)
            torch.set_default_dtype(dtype)
        else:
            _part_from_parent()
        replies: queue.SimpleQueue[Tensor] = queue.SimpleQueue()  # loading goes on while the trainer is not listening
        threading.Thread(target=_send_replies, args=(line, replies), daemon=True).start()
        while True:
            replies.put(_reply(batches, *_ORDER.unpack(_receive(line).numpy().data)))
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _reply(batches: Batches, step: int, micro: int) -> Tensor:
    try:
        return pack(batches.fetch(step, micro))
    except Exception as error:
        story = "".join(traceback.format_exception(error)).rstrip()
        error.add_note(f"\nIn a loader worker:\n{story}")
        try:
            unpack(packed := pack(error))
        except Exception:  # many an exception cannot be rebuilt from its arguments
            return pack(RunError(f"a loader worker failed:\n{story}"))
        return packed
    finally:
        sys.stdout.flush()  # a worker is killed in the end, and what the data set printed would go with it


def _part_from_parent() -> None:
    """Undo what a fork shares with the trainer, to the harm of one or the other."""
    gc.freeze()  # the trainer's garbage is not this process's to finalise
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # a progress bar's proxies may have been forked locked
    for file in psutil.Process().open_files():  # a data set's open files would have one position for all workers
        with suppress(OSError):
            if fcntl.fcntl(file.fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                own = os.open(file.path, os.O_RDONLY)
                os.lseek(own, os.lseek(file.fd, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, file.fd, inheritable=False)
                os.close(own)


def _exit_with(parent: int) -> NoReturn:
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(1)


def _send_replies(line: socket.socket, replies: "queue.SimpleQueue[Tensor]") -> None:
    with suppress(ConnectionError):
        while True:
            _send(line, replies.get().numpy().data)


def _new_line() -> tuple[socket.socket, socket.socket]:
    mine, theirs = socket.socketpair()
    mine.settimeout(None)  # a default that the program set for its downloads is not meant for this
    return mine, theirs


def _send(line: socket.socket, message: memoryview) -> None:
    line.sendall(_LENGTH.pack(message.nbytes))
    line.sendall(message)


def _receive(line: socket.socket) -> Tensor:
    length = bytearray(_LENGTH.size)
    _fill(line, memoryview(length))
    message = torch.empty(_LENGTH.unpack(length), dtype=torch.uint8)
    _fill(line, message.numpy().data)
    return message


def _fill(line: socket.socket, rest: memoryview) -> None:
    while rest:
        if not (count := line.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[count:]


def _describe(status: int) -> str:
    return f"was ended by a signal ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
