"""A rank's process: it runs a script or a module, as Python would.

It initializes MPI first. If the script succeeds, the rank keeps joining the other ranks' steps
until they finish too. If it fails, it skips `MPI_Finalize`, which would wait for them. It then
stays until the job ends, since MPI aborts the ranks that see it go, and they may still be saving.
"""

import atexit
import contextlib
import os
import runpy
import select
import signal
import socket
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

import mpi4py

from plait._base import get_num_threads, set_num_threads, size
from plait.cluster._hosts.loopback import end_confinement
from plait.cluster._launching.channel import Channel
from plait.cluster._training.communicator import SECRET_VARIABLE, OtherRankError
from plait.cluster._training.distribute import require_servers_in_use
from plait.cluster._training.outsiders import tell_workers
from plait.cluster._training.world import Operation, World, current_world, set_current_world

_SHUTDOWN_SECONDS = 5


class _Rank:
    """This process's part in the job, and its link to the launcher through its supervisor."""

    def __init__(self, supervisor_socket: int) -> None:
        self._world = World(_join_mpi(), self, os.environ.pop(SECRET_VARIABLE).encode())
        os.set_inheritable(supervisor_socket, False)
        self._supervisor = Channel(socket.socket(fileno=supervisor_socket))
        self._news = select.poll()
        self._news.register(self._supervisor, select.POLLIN)
        self._others_failure: str | None = None
        self._deadline: threading.Timer | None = None  # Set when the script has failed.
        self._dismissed = False
        set_current_world(self._world)
        tell_workers()
        os.register_at_fork(after_in_child=lambda: set_current_world(None))

    def give_up(self, cause: str) -> None:
        if self._others_failure is None:
            self._supervisor.send(event="gave up", cause=cause)

    def pause(self, seconds: float) -> None:
        if self._others_failure or self._listen(0):
            raise OtherRankError(f"[cluster] {self._others_failure}")
        if seconds:
            time.sleep(seconds)

    def fail(self, code: int) -> NoReturn:
        if current_world():  # Otherwise this is a forked child, whose exit does not end the rank.
            self._supervisor.send(event="leaving", code=code)
            # A normal exit flushes files, but waits for threads with no limit.
            self._deadline = threading.Timer(_SHUTDOWN_SECONDS, os._exit, [code])
            self._deadline.daemon = True
            self._deadline.start()
        sys.exit(code)

    def leave(self) -> None:
        """Runs last: after the script's threads have ended, and after its own exit handlers."""
        if current_world() is None:
            return
        self._supervisor.send(event="finished")
        if self._deadline:
            self._deadline.cancel()
        elif self._finalize():
            return self._supervisor.send(event="leaving", code=0)
        with contextlib.suppress(KeyboardInterrupt):
            while not self._dismissed:
                self._listen(None)

    def _finalize(self) -> bool:
        from mpi4py import MPI

        try:
            if not MPI.Is_finalized():
                self._world.collective(Operation.EXIT, self._close_replicas)
                MPI.Finalize()
        except BaseException as error:  # Python ignores an exit handler's exception.
            if self._world.broken:  # The launcher keeps the first cause that it was given.
                self.give_up("was interrupted while it worked with the others")
            else:
                sys.stderr.writelines(traceback.format_exception_only(error))
                self._supervisor.send(event="leaving", code=1)
            return False
        return True

    def _close_replicas(self) -> None:
        for replica in self._world.replicas:
            replica.close()
        require_servers_in_use(self._world)

    def _listen(self, milliseconds: int | None) -> bool:
        """Whether news has come. It is always that the job cannot go on."""
        if not self._news.poll(milliseconds):
            return False
        try:
            causes = [message["cause"] for message in self._supervisor.receive()]
        except EOFError:
            causes, self._dismissed = ["the job has ended"], True
        self._others_failure = self._others_failure or next(iter(causes), None)
        return self._others_failure is not None


def main(supervisor_socket: int, kind: str, target: str, *arguments: str) -> None:
    rank = _Rank(supervisor_socket)
    atexit.register(rank.leave)
    sys.argv = [target, *arguments]
    try:
        if kind == "module":
            sys.path.insert(0, os.getcwd())
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, os.path.dirname(os.path.realpath(target)))
            runpy.run_path(target, run_name="__main__")
    except SystemExit as request:
        if request.code:
            if not isinstance(request.code, int):
                print(request.code, file=sys.stderr)
            rank.fail(request.code % 256 or 1 if isinstance(request.code, int) else 1)
    except KeyboardInterrupt:
        rank.fail(128 + signal.SIGINT)
    except BaseException as error:
        frames = error.__traceback__
        while frames and any(frames.tb_frame.f_globals is own for own in (globals(), vars(runpy))):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        rank.fail(1)


def _join_mpi() -> Any:
    mpi4py.rc.finalize = False
    from mpi4py import MPI

    end_confinement()
    if MPI.COMM_WORLD.size != size():
        library = MPI.Get_library_version().splitlines()[0].partition(",")[0]
        sys.exit(
            f"[run] expected an MPI world of {size()} ranks, got {MPI.COMM_WORLD.size}; "
            f"mpi4py uses {library}, which must be the MPI that mpirun belongs to"
        )
    set_num_threads(max(get_num_threads() // int(os.environ["LOCAL_WORLD_SIZE"]), 1))
    # With these, a program that the script starts would try to join MPI as this rank.
    for name in [name for name in os.environ if name.startswith("PMIX_")]:
        del os.environ[name]
    return MPI.COMM_WORLD.Dup()  # A duplicate, since the script may use MPI itself.


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
