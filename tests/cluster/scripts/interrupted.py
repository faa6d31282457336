"""Waits for Ctrl-C beside a helper process, and then saves. Rank 0 saves after the others exit."""

import os
import select
import subprocess
from pathlib import Path

from plait import cluster

others = [os.pidfd_open(pid) for pid in cluster.gather(os.getpid())[1:]]
cluster.barrier()
helper = subprocess.Popen(["sleep", "300"], start_new_session=True)
try:
    print(os.getpid(), os.getppid(), helper.pid)
    while True:  # Python handles a signal between two waits, whichever thread received it.
        select.select([], [], [], 0.1)
except KeyboardInterrupt:
    for process in others if cluster.rank() == 0 else []:
        select.select([process], [], [])
    Path(f"saved by {cluster.rank()}").touch()
    raise
