"""Complete names over HTTP with FastAPI. A `plait.Batcher` batches the requests as they arrive.

    curl http://127.0.0.1:8000/get                     a name that starts with "get"
    curl http://127.0.0.1:8000/admin/stats             the queue, batch sizes and latencies
    curl -X POST http://127.0.0.1:8000/admin/reload    read the --weights file again

Without --weights, another thread trains the model meanwhile. It needs `fastapi` and `uvicorn`.
"""

import argparse
import contextlib
import queue
import socket
import threading
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import uvicorn
from fastapi import FastAPI, HTTPException
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from speller import ALPHABET, END, Speller, library_names

import plait

LONGEST = 40
TIMEOUT = 30  # Seconds.


def complete(model: Speller, prefix: str) -> str:
    """Written for one request. It sees one version of the weights, through steps and reloads."""
    scores, state = model.step(END, None)
    for letter in prefix:
        scores, state = model.step(letter, state)
    while len(prefix) < LONGEST and (letter := ALPHABET[scores.argmax().item()]) != END:
        prefix += letter
        scores, state = model.step(letter, state)
    return prefix


def complete_alone(model: Speller, prefix: str) -> str:
    with plait.Graph(train=False, grad=False):
        return complete(model, prefix)


def make_app(model: Speller, weights: Path | None, max_queue: int, batched: bool) -> FastAPI:
    batcher = plait.Batcher(partial(complete, model), max_queue=max_queue)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with batcher:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)

    @app.get("/admin/stats")
    async def stats() -> dict[str, int | float]:
        return batcher.stats()._asdict()

    @app.post("/admin/reload")
    def reload() -> dict[str, bool]:
        """FastAPI runs a plain function on a thread, so requests go on while the file is read."""
        if weights is None:
            raise HTTPException(409, "expected a server that was started with --weights")
        try:
            plait.load(model, weights)
        except (OSError, ValueError) as error:
            raise HTTPException(500, f"the old weights are still in use: {error}") from error
        return {"reloaded": True}

    @app.get("/{prefix:path}")
    async def completion(prefix: str) -> PlainTextResponse:
        if len(prefix) > LONGEST or not set(prefix) <= set(ALPHABET[1:]):
            raise HTTPException(400, f"expected up to {LONGEST} of a to z and _")
        if not batched:
            return PlainTextResponse(await run_in_threadpool(complete_alone, model, prefix) + "\n")
        try:
            return PlainTextResponse(await batcher.acall(prefix, timeout=TIMEOUT) + "\n")
        except queue.Full:
            raise HTTPException(503, "too many requests", {"Retry-After": "1"}) from None
        except TimeoutError:
            raise HTTPException(504, f"no answer within {TIMEOUT} seconds") from None

    return app


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--port", type=int, default=8000, help="0 lets the system choose")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--steps", type=int, default=1000, help="how long to train")
    source.add_argument("--weights", type=Path, help="a file from plait.save(Speller(), ...)")
    parser.add_argument("--max-queue", type=int, default=1024, help="beyond it, the answer is 503")
    parser.add_argument("--unbatched", action="store_true", help="a graph for each request")
    args = parser.parse_args()

    model = Speller()
    try:
        if args.weights:
            plait.load(model, args.weights)
        app = make_app(model, args.weights, args.max_queue, batched=not args.unbatched)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    try:
        listener = socket.create_server(("127.0.0.1", args.port))
    except (OSError, OverflowError) as error:
        parser.error(f"cannot listen on port {args.port}: {error}")
    # Otherwise each answer's body waits some 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    if not args.weights:
        lesson = [library_names(), args.steps]
        threading.Thread(target=model.learn, args=lesson, daemon=True).start()
    with listener, contextlib.suppress(KeyboardInterrupt):
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


if __name__ == "__main__":
    main()
