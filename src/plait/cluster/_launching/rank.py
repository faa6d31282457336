"""A rank's process: it runs a script or a module, as Python would.

It initializes MPI first. If the script succeeds, the rank keeps joining the other ranks' steps
until they finish too. If it fails, it exits without `MPI_Finalize`, which would wait for them.
"""

import atexit
import contextlib
import os
import runpy
import signal
import sys
import threading
import traceback
from typing import NoReturn

import mpi4py

from plait._base import get_num_threads, set_num_threads, size
from plait.cluster._training.world import Operation, World, current_world, set_current_world

_SHUTDOWN_SECONDS = 5


def main(exit_pipe: int, kind: str, target: str, *arguments: str) -> None:
    """`exit_pipe` tells the supervisor the code that this process is about to exit with."""
    os.set_inheritable(exit_pipe, False)
    world = _join()
    # It runs last: after the script's threads have ended, and after its own handlers.
    atexit.register(_leave, world, exit_pipe)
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
            _fail(exit_pipe, request.code % 256 or 1 if isinstance(request.code, int) else 1)
    except KeyboardInterrupt:
        _fail(exit_pipe, 128 + signal.SIGINT)
    except BaseException as error:
        frames = error.__traceback__
        while frames and any(frames.tb_frame.f_globals is own for own in (globals(), vars(runpy))):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        _fail(exit_pipe, 1)


def _join() -> World:
    mpi4py.rc.finalize = False
    from mpi4py import MPI

    if MPI.COMM_WORLD.size != size():
        library = MPI.Get_library_version().splitlines()[0].partition(",")[0]
        sys.exit(
            f"[run] expected an MPI world of {size()} ranks, got {MPI.COMM_WORLD.size}; "
            f"mpi4py uses {library}, which must be the MPI that mpirun belongs to"
        )
    set_num_threads(max(get_num_threads() // int(os.environ["LOCAL_WORLD_SIZE"]), 1))
    world = World(MPI.COMM_WORLD.Dup())  # A duplicate, since the script may use MPI itself.
    set_current_world(world)
    os.register_at_fork(after_in_child=lambda: set_current_world(None))
    return world


def _fail(exit_pipe: int, code: int) -> NoReturn:
    if current_world() is None:  # This is a forked child, whose exit does not end the rank.
        sys.exit(code)
    _announce(exit_pipe, code)
    atexit.unregister(_leave)
    # A normal exit flushes files, but waits for threads with no limit, so it gets a deadline.
    deadline = threading.Timer(_SHUTDOWN_SECONDS, os._exit, [code])
    deadline.daemon = True
    deadline.start()
    sys.exit(code)


def _announce(exit_pipe: int, code: int) -> None:
    """Report the exit in advance, or the launcher might blame a rank that MPI aborts for it."""
    with contextlib.suppress(OSError):
        os.write(exit_pipe, bytes([code]))


def _leave(world: World, exit_pipe: int) -> None:
    from mpi4py import MPI

    if current_world() is None:
        return
    try:
        if not MPI.Is_finalized():
            with world.collective(Operation.EXIT):
                for replica in world.replicas:
                    replica.close()
            MPI.Finalize()
        _announce(exit_pipe, 0)
    except BaseException as error:  # Python ignores an exit handler's exception.
        sys.stderr.writelines(traceback.format_exception_only(error))
        sys.stdout.flush()
        os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
