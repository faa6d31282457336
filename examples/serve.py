"""Complete names over HTTP, on a thread for each request, while another thread trains the model.

There is one copy of the weights and no lock. Try `curl http://127.0.0.1:8000/get`.
"""

import argparse
import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from speller import ALPHABET, END, Speller, library_names

import plait

LONGEST = 40


def complete(model: Speller, prefix: str) -> str:
    """The graph sees one version of the weights, however many steps are taken meanwhile."""
    with plait.Graph(train=False, grad=False):
        scores, state = model.step(END, None)
        for letter in prefix:
            scores, state = model.step(letter, state)
        while len(prefix) < LONGEST and (letter := ALPHABET[scores.argmax().item()]) != END:
            prefix += letter
            scores, state = model.step(letter, state)
    return prefix


def make_server(model: Speller, port: int) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            prefix = self.path[1:]
            if len(prefix) > LONGEST or not set(prefix) <= set(ALPHABET[1:]):
                self.send_error(400, f"expected up to {LONGEST} of a to z and _")
                return
            self.send_response(200)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(f"{complete(model, prefix)}\n".encode())

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="0 lets the system choose")
    parser.add_argument("--steps", type=int, default=1000, help="how long to train")
    args = parser.parse_args()

    model = Speller()
    try:
        server = make_server(model, args.port)
    except (OSError, OverflowError) as error:
        parser.error(f"cannot listen on port {args.port}: {error}")
    threading.Thread(target=model.learn, args=[library_names(), args.steps], daemon=True).start()
    with server, contextlib.suppress(KeyboardInterrupt):
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
