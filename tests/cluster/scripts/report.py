"""Prints what a rank was given, and meets the others at MASTER_ADDR, as PyTorch would."""

import json
import os
import socket
import sys

from plait import cluster

master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
listener = socket.create_server(master) if cluster.rank() == 0 else None
cluster.barrier()
socket.create_connection(master).close()
cluster.barrier()

names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GREETING"]
report = {name: os.environ.get(name) for name in names}
report |= {"argv": sys.argv, "folder": os.getcwd(), "host": socket.gethostname()}
print(json.dumps(report))
sys.stderr.write("no end of line")
