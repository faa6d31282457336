"""Drive real servers with random pushes and failures, against a plain model of what was accepted.

The model is a list of each trainer's accepted gradients. A push is accepted if it returns, or if it
raises and `client.step` has gone up. Every table must hold exactly their sum. Only a crash may take
steps back, never past a checkpoint, and never without a `RestoredError`.

Each trainer also has a table of its own, which it pushes to, assigns, empties and drops. Those
edits are accepted if they return, or if `client.edits` has gone up, and are kept in a second list.

With replicas, one server at a time is also killed or cut off, and that may take nothing back.

It uses only public names. It needs the main thread, for its signals.
"""

import argparse
import collections
import contextlib
import functools
import os
import random
import signal
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np

from plait import pserver

# The mode, the number of trainers, and each server's number of shards.
JOBS = {
    "one-shard": ("sync", 1, [1]),
    "one-shard-async": ("async", 2, [1]),
    "three-shards": ("sync", 2, [2, 1]),
    "three-shards-async": ("async", 2, [1, 2]),
    "replicas": ("sync", 2, [1, 1, 1]),
    "replicas-async": ("async", 2, [2, 1, 1]),
    "two-replicas": ("sync", 2, [1, 1]),
    "two-replicas-async": ("async", 2, [1, 1]),
}
QUICK = {"push": 40, "submit": 6, "interrupt": 30, "break_link": 8, "handler": 6, "check": 8}
QUICK |= {"checkpoint": 1, "reconnect": 1, "drop": 3}
TRANSPORTS = ["socket", "shared-memory"]
EDIT_SHARE = 0.25
SLOW = ["time_out", "stop", "kill", "restart_one", "stop", "kill"]
SLOW_WITH_REPLICAS = ["kill_copy", "cut_copy", "kill_copy", "stop", "restart_one", "kill_all"]
SLOW_SHARE = 0.008
# Each shard's part of a push or an assignment is large enough to go by shared memory.
ROWS, OWN_WIDTH, IDS = 10_000, 512, np.arange(40) * 977
TIMEOUT, PATIENCE = 0.5, 60


@contextlib.contextmanager
def signal_within(seconds, handler):
    armed = [True]
    signal.signal(signal.SIGALRM, lambda *_: armed and armed.pop() and handler())
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        armed.clear()


def ctrl_c():
    raise KeyboardInterrupt


def patiently(action):
    """The clients' timeout is short, so a busy machine may exceed it with nothing wrong."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return action()
        except TimeoutError:
            if time.monotonic() > deadline:
                raise


def is_whole(shards):
    return all(shard["copies"] == 2 and not shard["catching_up"] for shard in shards)


class Job:
    def __init__(self, name, transport, seed, cleanup):
        self.transport, self.replicated = transport, "replicas" in name
        mode, trainers, shards = JOBS[name]
        self.random, self.sync, self.ranks = random.Random(seed), mode == "sync", range(trainers)
        settings = {"mode": mode, "num_gradient_servers": trainers, "reduce": "sum"}
        settings["checkpoint_dir"] = cleanup.enter_context(tempfile.TemporaryDirectory())
        self.servers = [pserver.start(ports_num=count, **settings) for count in shards]
        for server in self.servers:
            cleanup.callback(server.kill)
        self.addresses = [address for server in self.servers for address in server.addresses]
        self.sockets = collections.deque(maxlen=trainers * sum(shards))
        cleanup.enter_context(mock.patch("socket.create_connection", self._recording_sockets()))
        self.clients, self.tables, self.own = {}, {}, {}
        cleanup.callback(lambda: [client.abandon() for client in self.clients.values()])
        for rank in self.ranks:
            patiently(lambda rank=rank: self._connect(rank))
        self.accepted = [[] for _ in self.ranks]
        self.edits = [[] for _ in self.ranks]  # Each is a value, and the step that it followed.
        self.saved_edits = [0 for _ in self.ranks]
        self.saved = [0 for _ in self.ranks]  # The steps that not even a crash may lose.
        self.told = set()  # The ranks that have had a RestoredError since the last outage began.

    def push(self, around=lambda client: contextlib.nullcontext(), background=False):
        rank = self._next_rank()
        if self.random.random() < EDIT_SHARE:
            return self._edit(rank, self.random.choice(["assign", "assign", "delete"]), around)
        client, accepted, (dense, sparse) = (
            self.clients[rank],
            self.accepted[rank],
            self.tables[rank],
        )
        value = self.random.randrange(1, 100)
        gradient = np.zeros((ROWS, len(self.ranks)), np.float32)
        gradient[:, rank] = value
        push = {dense: gradient, sparse: (IDS, gradient[: len(IDS)])}
        push[self.own[rank]] = IDS, np.full((len(IDS), OWN_WIDTH), value)
        try:
            with around(client):
                client.submit(push).result() if background else client.exchange(push)
        except pserver.RestoredError:
            self.told.add(rank)
            return False
        except (KeyboardInterrupt, TimeoutError):
            gradient[...] = 1000  # The caller's arrays are its own again.
            if client.step == len(accepted) + 1:
                accepted.append(value)
            return False
        accepted.append(value)
        assert client.step == len(accepted), f"step {client.step} after {len(accepted)} pushes"
        return True

    def submit(self):
        self.push(background=True)

    def interrupt(self):
        self.push(lambda client: signal_within(self._instant(), ctrl_c))

    def drop(self):
        rank = self._next_rank()
        self._edit(rank, "drop", lambda client: signal_within(self._instant(), ctrl_c))
        patiently(lambda: self._declare_own(rank))

    def break_link(self):
        def cut(link=self.random.choice(self.sockets)):  # noqa: B008
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

        self.push(lambda client: signal_within(self._instant(), cut))

    def handler(self):
        """A signal handler uses the client in the middle of its push."""
        self.push(lambda client: signal_within(self._instant(), lambda: client.table("dense")))

    def time_out(self):
        pid = self.random.choice(self.servers).pid
        pause = lambda: os.kill(pid, signal.SIGSTOP)  # noqa: E731
        while self.push(lambda client: signal_within(self._instant(), pause)):
            pass
        os.kill(pid, signal.SIGCONT)
        self.push()
        self.check()

    def checkpoint(self):
        self.check()
        patiently(self.random.choice(self.clients).checkpoint)
        self.saved = [len(values) for values in self.accepted]
        self.saved_edits = [len(edits) for edits in self.edits]

    def reconnect(self):
        """A trainer dies, and another process takes its rank."""
        self.check()
        rank = self.random.choice(self.ranks)
        self.clients[rank].abandon()
        patiently(lambda: self._connect(rank))
        self.check()

    def stop(self):
        servers = self.random.sample(self.servers, len(self.servers))
        self._outage([s.stop for s in servers] + [s.restart for s in servers], clean=True)

    def restart_one(self):
        saved = self.saved, self.saved_edits
        self._outage([self.random.choice(self.servers).restart], clean=True)
        if self.replicated:  # The others go on, and so write no checkpoint.
            self.saved, self.saved_edits = saved

    def kill(self):
        server = self.random.choice(self.servers)
        self._outage([server.kill, server.restart], clean=False)

    def kill_all(self):
        self._outage(
            [s.kill for s in self.servers] + [s.restart for s in self.servers], clean=False
        )

    def kill_copy(self):
        self._lose_copy(lambda server: server.kill(), lambda server: server.restart())

    def cut_copy(self):
        self._lose_copy(
            lambda server: os.kill(server.pid, signal.SIGSTOP),
            lambda server: os.kill(server.pid, signal.SIGCONT),
        )

    def check(self):
        self._call_on_every_client()
        while self.sync and len({len(values) for values in self.accepted}) > 1:
            self.push()
        self._call_on_every_client()
        expected = [-sum(values) for values in self.accepted]
        for rank, client in self.clients.items():
            dense, sparse = self.tables[rank]
            pulled = patiently(functools.partial(client.exchange, pull={dense: None, sparse: IDS}))
            assert client.step == len(self.accepted[rank]), (client.step, len(self.accepted[rank]))
            for weights in pulled.values():
                assert (weights == expected).all(), (np.unique(weights, axis=0), expected)
            value, step = self.edits[rank][-1] if self.edits[rank] else (0, 0)
            own = patiently(functools.partial(self.own[rank].pull, IDS))
            assert (own == value - sum(self.accepted[rank][step:])).all(), (own, value, step)
            assert client.edits == len(self.edits[rank])

    def _lose_copy(self, fail, mend):
        """A server fails in the middle of a push, and half the time again while it catches up."""
        server = self.random.choice(self.servers)
        self.told.clear()
        for _ in range(self.random.choice([1, 2])):
            self.check()  # One of two servers goes on alone only if every trainer is connected.
            failed = []
            while not failed:
                handler = lambda failed=failed: failed.append(fail(server))  # noqa: E731
                self.push(lambda client, handler=handler: signal_within(self._instant(), handler))
            self.check()
            mend(server)
            deadline = time.monotonic() + self.random.uniform(0, 0.1)
            while time.monotonic() < deadline:
                self.push()
        assert not self.told, "the replicas went back to a checkpoint"
        self.wait_for_copies()
        self.check()

    def wait_for_copies(self):
        deadline = time.monotonic() + PATIENCE
        while self.replicated and not is_whole(shards := pserver.status(self.addresses)):
            assert time.monotonic() < deadline, shards
            self.push()

    def _next_rank(self):
        if self.sync:  # One thread plays every trainer, so none may wait for another.
            return min(self.ranks, key=lambda rank: len(self.accepted[rank]))
        return self.random.choice(self.ranks)

    def _edit(self, rank, kind, around):
        client, edits = self.clients[rank], self.edits[rank]
        value = self.random.randrange(1, 100) if kind == "assign" else 0
        rows, edit = (
            np.full((len(IDS), OWN_WIDTH), value, np.float32),
            (value, len(self.accepted[rank])),
        )
        arguments = {"assign": (IDS, rows), "delete": (IDS,), "drop": ()}[kind]
        try:
            with around(client):
                getattr(self.own[rank], kind)(*arguments)
        except pserver.RestoredError:
            self.told.add(rank)
            return False
        except (KeyboardInterrupt, TimeoutError):
            rows[...] = 1000
            if client.edits == len(edits) + 1:
                edits.append(edit)
            return False
        edits.append(edit)
        assert client.edits == len(edits), f"{client.edits} edits counted of {len(edits)}"
        return True

    def _outage(self, actions, clean):
        """Another thread acts on the servers while this one pushes."""
        self.check()
        self.told.clear()
        before = [len(values) for values in self.accepted]
        edits_before = [len(edits) for edits in self.edits]
        with ThreadPoolExecutor(1) as pool:
            done = pool.submit(lambda: [action() for action in actions])
            while not done.done():
                if not self.push():
                    break
            done.result()
        self._call_on_every_client()
        reached = [len(values) for values in self.accepted]
        least = self.saved
        if clean:
            least = reached
            self.saved = before  # Later pushes may have come after the restart.
        for rank, client in self.clients.items():
            step = client.step
            assert least[rank] <= step <= reached[rank], (least, step, reached)
            assert step == reached[rank] or rank in self.told, "steps were lost in silence"
            del self.accepted[rank][step:]
            kept, made = client.edits, len(self.edits[rank])
            assert (made if clean else self.saved_edits[rank]) <= kept <= made, (kept, made)
            assert kept == made or rank in self.told, "edits were lost in silence"
            del self.edits[rank][kept:]
            patiently(functools.partial(self._declare_own, rank))
        if clean:
            self.saved_edits = edits_before
        self.wait_for_copies()
        self.check()

    def _call_on_every_client(self):
        """This waits for no trainer, but it makes each client rejoin if it has to."""
        for rank, client in self.clients.items():
            try:
                patiently(functools.partial(client.table, "dense"))
            except pserver.RestoredError:
                self.told.add(rank)

    def _connect(self, rank):
        options = {"shared_memory": self.transport == "shared-memory"}
        options |= {"replicas": 2} if self.replicated else {}
        client = pserver.connect(self.addresses, rank, timeout=TIMEOUT, **options)
        self.clients[rank], width = client, len(self.ranks)
        self.tables[rank] = (
            patiently(lambda: client.dense("dense", np.zeros((ROWS, width)), lr=1)),
            patiently(lambda: client.sparse("sparse", width, lr=1, init_scale=0)),
        )
        patiently(lambda: self._declare_own(rank))

    def _declare_own(self, rank):
        self.own[rank] = self.clients[rank].sparse(f"own {rank}", OWN_WIDTH, lr=1, init_scale=0)

    def _instant(self):
        """From 10 µs to 3 ms, so that some fall in each part of a push, or of rejoining."""
        return 1e-5 * 300 ** self.random.random()

    def _recording_sockets(self):
        create = socket.create_connection

        def create_and_record(*arguments):
            self.sockets.append(link := create(*arguments))
            return link

        return create_and_record


def run(name, transport, operations, seed=0):
    chance = random.Random(seed)
    kinds, share = (
        (SLOW_WITH_REPLICAS, 3 * SLOW_SHARE) if "replicas" in name else (SLOW, SLOW_SHARE)
    )
    slow = [kinds[i % len(kinds)] for i in range(max(4, round(share * operations)))]
    plan = slow + chance.choices(list(QUICK), list(QUICK.values()), k=operations - len(slow))
    chance.shuffle(plan)
    with contextlib.ExitStack() as cleanup:
        job = Job(name, transport, seed, cleanup)
        for number, operation in enumerate(plan):
            try:
                getattr(job, operation)()
            except Exception as error:
                error.add_note(
                    f"{name} on {transport}, seed {seed}, operation {number}: {operation}"
                )
                raise
        job.check()
    steps = [len(values) for values in job.accepted]
    counts = dict(collections.Counter(plan))
    print(f"{name} on {transport}: reached steps {steps} through {counts}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("operations", type=int)
    parser.add_argument("--transport", choices=TRANSPORTS, default="shared-memory")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    run(options.job, options.transport, options.operations, options.seed)
