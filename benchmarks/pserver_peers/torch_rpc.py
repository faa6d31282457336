"""A parameter server on PyTorch's RPC, with SGD and one trainer on loopback. It prints JSON.

On one host, that RPC prefers shared memory to TCP.
"""

import itertools
import json
import os
import tempfile
from functools import partial

import torch
from torch import Tensor
from torch.distributed import rpc
from workloads import FLOATS, ROWS, TABLE_ROWS, WIDTH, rounds_a_second

LEARNING_RATE = 0.01
weights: dict[str, Tensor] = {}  # Only the server fills it.


def dense_round(name: str, gradient: Tensor) -> Tensor:
    return weights[name].add_(gradient, alpha=-LEARNING_RATE)


def sparse_round(push_ids: Tensor, gradient: Tensor, pull_ids: Tensor) -> Tensor:
    # Scaling first is two to three times as fast as index_add_'s own `alpha`.
    weights["table"].index_add_(0, push_ids, gradient.mul_(-LEARNING_RATE))
    return weights["table"].index_select(0, pull_ids)


def train() -> dict[str, float]:
    call, rates = partial(rpc.rpc_sync, "server"), {}
    for name, size in FLOATS.items():
        # RPC allocates each message anew, so page faults slow the first seconds of large ones.
        warm_up = 4 if name == "dense" else 0.3
        rates[name] = rounds_a_second(partial(call, dense_round, (name, torch.ones(size))), warm_up)
    # The ids are cloned because RPC sends the whole storage of a view.
    ids = itertools.cycle([part.clone() for part in torch.randperm(TABLE_ROWS).split(ROWS)[:-1]])
    gradient = torch.ones(ROWS, WIDTH)
    rates["sparse"] = rounds_a_second(lambda: call(sparse_round, (next(ids), gradient, next(ids))))
    return rates


def run(rank: int, rendezvous: str) -> None:
    torch.set_num_threads(1)
    if rank == 0:
        weights.update({name: torch.ones(size) for name, size in FLOATS.items()})
        weights["table"] = torch.ones(TABLE_ROWS, WIDTH)
    # They meet through a file, because the default TCP store listens on every interface.
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{rendezvous}", rpc_timeout=60)
    rpc.init_rpc(("server", "trainer")[rank], rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 1:
        print(json.dumps(train()), flush=True)
    rpc.shutdown()


if __name__ == "__main__":
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            run, args=(os.path.join(folder, "store"),), nprocs=2, start_method="fork"
        )
