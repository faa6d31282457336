"""A rank's process: it runs a script or a module, as Python would.

It joins the MPI world first. If the script succeeds, the rank follows the others to their end. If
it fails, the rank leaves without a word to MPI, which would wait for them.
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
from plait.cluster._training import world as _world

_SHUTDOWN_SECONDS = 5


def main(alarm: int, kind: str, target: str, *arguments: str) -> None:
    """`alarm` is a pipe to the keeper, for the code that this process is about to exit with."""
    os.set_inheritable(alarm, False)
    world = _join()
    # It runs last: after the script's threads have ended, and after its own handlers.
    atexit.register(_leave, world, alarm)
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
            _fail(alarm, request.code % 256 or 1 if isinstance(request.code, int) else 1)
    except KeyboardInterrupt:
        _fail(alarm, 128 + signal.SIGINT)
    except BaseException as error:
        frames = error.__traceback__
        while frames and any(frames.tb_frame.f_globals is own for own in (globals(), vars(runpy))):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        _fail(alarm, 1)


def _join() -> _world.World:
    mpi4py.rc.finalize = False
    from mpi4py import MPI

    if MPI.COMM_WORLD.size != size():
        library = MPI.Get_library_version().splitlines()[0].partition(",")[0]
        sys.exit(
            f"[run] expected an MPI world of {size()} ranks, got {MPI.COMM_WORLD.size}; "
            f"mpi4py uses {library}, which must be the MPI that mpirun belongs to"
        )
    set_num_threads(max(get_num_threads() // int(os.environ["LOCAL_WORLD_SIZE"]), 1))
    _world.current = _world.World(MPI.COMM_WORLD.Dup())  # The script may use MPI itself.
    os.register_at_fork(after_in_child=lambda: setattr(_world, "current", None))
    return _world.current


def _fail(alarm: int, code: int) -> NoReturn:
    if _world.current is None:  # A fork of the rank, whose end is not the rank's.
        sys.exit(code)
    _announce(alarm, code)
    atexit.unregister(_leave)
    # Python closes files on its way out, but would wait for ever for a thread.
    deadline = threading.Timer(_SHUTDOWN_SECONDS, os._exit, [code])
    deadline.daemon = True
    deadline.start()
    sys.exit(code)


def _announce(alarm: int, code: int) -> None:
    """Other ranks may die of this one's end, and sooner, so the launcher hears of it beforehand."""
    with contextlib.suppress(OSError):
        os.write(alarm, bytes([code]))


def _leave(world: _world.World, alarm: int) -> None:
    from mpi4py import MPI

    if _world.current is None:
        return
    try:
        if not MPI.Is_finalized():
            with world.meeting(_world.Errand.EXIT):
                for replica in world.replicas:
                    replica.close()
            MPI.Finalize()
        _announce(alarm, 0)
    except BaseException as error:  # Python ignores an exit handler's exception.
        sys.stderr.writelines(traceback.format_exception_only(error))
        sys.stdout.flush()
        os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
