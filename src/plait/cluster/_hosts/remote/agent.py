"""Answers requests, one JSON line each, until its input ends."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from typing import Any

_SECONDS_TO_CLEAN_UP = 3


def serve(mark: str) -> None:
    """Each reply starts with `mark`, which distinguishes it from anything that the login prints."""
    modules: dict[str, dict[str, Any]] = {}
    cleanup, lock = contextlib.ExitStack(), threading.Lock()

    def reply(**fields: object) -> None:
        with lock:
            print(f"\n{mark}{json.dumps(fields)}", flush=True)

    def answer(request: dict[str, Any]) -> None:
        try:
            function = modules[request["module"]][request["function"]]
            reply(id=request["id"], result=function(*request["arguments"]))
        except Exception as error:
            reply(id=request["id"], error=str(error) or type(error).__name__)

    reply(id=0, result=None)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            request = json.loads(input())
            if "source" in request:
                module = modules[request["module"]] = {"__name__": request["module"]}
                exec(request["source"], module)
                if "CLEANUP" in module:
                    cleanup.push(module["CLEANUP"])
            # Each request gets a thread, because a call that touches a dead mount never returns.
            threading.Thread(target=answer, args=(request,), daemon=True).start()
    cleaning = threading.Thread(target=cleanup.close, daemon=True)
    cleaning.start()
    cleaning.join(_SECONDS_TO_CLEAN_UP)
    os._exit(0)
