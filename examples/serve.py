"""Complete names over HTTP with FastAPI. A `plait.Batcher` batches the requests as they arrive.

    curl http://127.0.0.1:8000/get                     a name that starts with "get"
    curl -N http://127.0.0.1:8000/get?stream=true      the same, a letter at a time
    curl -N http://127.0.0.1:8000/chat -d "Hello"      the answer of --model, as it is written
    curl http://127.0.0.1:8000/admin/stats             the queue, batch sizes and latencies
    curl -X POST http://127.0.0.1:8000/admin/reload    read the --weights file again

Without --weights, another thread trains the model meanwhile. It needs `fastapi` and `uvicorn`.
"""

import argparse
import contextlib
import operator
import queue
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from functools import partial
from pathlib import Path

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse, Response, StreamingResponse
from speller import ALPHABET, END, Speller, library_names

import plait

LONGEST = 40
LONGEST_MESSAGE, LONGEST_ANSWER = 100_000, 512  # In bytes, and in tokens.
TIMEOUT = 30  # Seconds, for an answer or for each piece of one.


def spell(model: Speller, prefix: str) -> Iterator[str]:
    """Written for one request. It sees one version of the weights, through steps and reloads."""
    scores, state = model.step(END, None)
    for letter in prefix:
        scores, state = model.step(letter, state)
    yield prefix
    for _ in range(LONGEST - len(prefix)):
        if (letter := ALPHABET[scores.argmax().item()]) == END:
            break
        yield letter
        scores, state = model.step(letter, state)


def complete(model: Speller, prefix: str) -> str:
    return "".join(spell(model, prefix))


def complete_alone(model: Speller, prefix: str) -> str:
    with plait.Graph(train=False, grad=False):
        return complete(model, prefix)


def make_app(
    model: Speller,
    weights: Path | None,
    lm: "plait.pretrained.Decoder | None",
    max_queue: int,
    batched: bool,
) -> FastAPI:
    # Each request is a function to call, so all kinds of them share one batcher.
    batcher = plait.Batcher(operator.call, max_queue=max_queue)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with batcher:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)

    @app.exception_handler(queue.Full)
    async def refused(*_: object) -> Response:
        return PlainTextResponse("too many requests\n", 503, {"Retry-After": "1"})

    @app.exception_handler(TimeoutError)
    async def late(*_: object) -> Response:
        return PlainTextResponse(f"no answer within {TIMEOUT} seconds\n", 504)

    def streamed(pieces: Iterator[str]) -> Response:
        """If the client leaves, the task that reads is cancelled, and that ends the request."""
        arriving = batcher.astream(lambda: pieces, timeout=TIMEOUT)
        return StreamingResponse(arriving, media_type="text/plain")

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

    @app.post("/chat")
    async def chat(request: Request) -> Response:
        if lm is None:
            raise HTTPException(409, "expected a server that was started with --model")
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > LONGEST_MESSAGE:
                raise HTTPException(413, f"expected at most {LONGEST_MESSAGE:,} bytes")
        try:
            messages = [{"role": "user", "content": body.decode()}]
            ids = await run_in_threadpool(lm.tokenize_chat, messages)
            # This checks the prompt, and computes nothing until the batcher takes a piece.
            pieces = lm.stream(ids, max_new_tokens=LONGEST_ANSWER)
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        return streamed(pieces)

    @app.get("/{prefix:path}")
    async def completion(prefix: str, stream: bool = False) -> Response:
        if len(prefix) > LONGEST or not set(prefix) <= set(ALPHABET[1:]):
            raise HTTPException(400, f"expected up to {LONGEST} of a to z and _")
        if stream:
            return streamed(spell(model, prefix))
        if not batched:
            return PlainTextResponse(await run_in_threadpool(complete_alone, model, prefix) + "\n")
        name = await batcher.acall(partial(complete, model, prefix), timeout=TIMEOUT)
        return PlainTextResponse(name + "\n")

    return app


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--port", type=int, default=8000, help="0 lets the system choose")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--steps", type=int, default=1000, help="how long to train")
    source.add_argument("--weights", type=Path, help="a file from plait.save(Speller(), ...)")
    parser.add_argument("--model", help="for /chat, such as HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-queue", type=int, default=1024, help="beyond it, the answer is 503")
    parser.add_argument("--unbatched", action="store_true", help="a graph for each request")
    args = parser.parse_args()

    model = Speller()
    try:
        if args.weights:
            plait.load(model, args.weights)
        lm = plait.pretrained.load(args.model, weights="int8") if args.model else None
        app = make_app(model, args.weights, lm, args.max_queue, batched=not args.unbatched)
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
