"""Bare TCP on loopback, with no update: the limit for a parameter server. It prints JSON."""

import json
import multiprocessing
import socket
import struct
from multiprocessing.connection import Connection

from workloads import FLOATS, ROWS, WIDTH, rounds_a_second

HEADER = struct.Struct("<QQ")  # The bytes that follow, and the bytes wanted back.
# The bytes of a request and of its reply. A sparse request has two lists of ids beside its rows.
SIZES = {name: (4 * count, 4 * count) for name, count in FLOATS.items()}
SIZES["sparse"] = ROWS * (2 * 8 + 4 * WIDTH), ROWS * 4 * WIDTH


def read_into(link: socket.socket, view: memoryview) -> bool:
    """Fills `view`, unless the other side closes first."""
    while view and (count := link.recv_into(view)):
        view = view[count:]
    return not view


def filled(size: int) -> memoryview:
    return memoryview(bytearray(b"\x01") * size)


def serve(port: Connection) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        port.send(listener.getsockname()[1])
        link, _ = listener.accept()
    largest = max(map(max, SIZES.values()))
    header, inbox, outbox = filled(HEADER.size), filled(largest), filled(largest)
    with link:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while read_into(link, header):
            incoming, outgoing = HEADER.unpack(header)
            read_into(link, inbox[:incoming])
            link.sendall(outbox[:outgoing])


def measure(link: socket.socket, sent: int, wanted: int) -> float:
    request, reply = filled(HEADER.size + sent), filled(wanted)
    HEADER.pack_into(request, 0, sent, wanted)

    def step() -> None:
        link.sendall(request)
        if not read_into(link, reply):
            raise EOFError("the server closed the connection")

    return rounds_a_second(step)


def main() -> None:
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    with socket.create_connection(("127.0.0.1", ours.recv())) as link:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        print(json.dumps({name: measure(link, *sizes) for name, sizes in SIZES.items()}))
    server.join(10)


if __name__ == "__main__":
    main()
