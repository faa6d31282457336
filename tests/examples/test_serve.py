import contextlib
import json
import re
import signal
import subprocess
import sys
from http.client import HTTPConnection

import pytest
from concurrency import PATIENCE, in_threads
from shared_folder import ROOT
from tiny_decoders import write_llama

import plait


@contextlib.contextmanager
def server(*arguments):
    """Gives a function that makes a request. Ctrl-C must then end the server quietly."""
    process = subprocess.Popen(
        [sys.executable, ROOT / "examples/serve.py", "--port", "0", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def ask(path, method="GET", body=None):
        with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
            connection.request(method, path, body)
            response = connection.getresponse()
            return response.status, response.read().decode()

    try:
        port = int(process.stdout.readline().rpartition(":")[2])
        yield ask
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=PATIENCE)[1]
        assert process.returncode == 0
    finally:
        process.kill()


def test_it_answers_many_clients_while_it_trains():
    with server("--steps", 10**6) as ask:
        for answers in in_threads(4, lambda _: [ask("/get") for _ in range(3)]):
            assert all(code == 200 and re.fullmatch("get[a-z_]*\n", text) for code, text in answers)
        assert ask("/<b>")[0] == ask("/" + "a" * 100)[0] == 400
        assert ask("/admin/reload", "POST")[0] == ask("/chat", "POST", b"Hi")[0] == 409
        stats = json.loads(ask("/admin/stats")[1])
        assert (stats["completed"], stats["queued"]) == (12, 0) and stats["median_latency"] > 0


def test_it_streams_a_name_and_a_chat(tmp_path):
    pytest.importorskip("tokenizers")
    lm = plait.pretrained.load(write_llama(tmp_path), weights="int8")
    expected = lm.generate(lm.tokenize_chat([{"role": "user", "content": "Hi"}]))
    with server("--steps", 0, "--model", tmp_path) as ask:
        assert ask("/get?stream=true") == (200, ask("/get")[1].removesuffix("\n"))
        assert in_threads(2, lambda _: ask("/chat", "POST", b"Hi")) == [(200, expected)] * 2
        assert ask("/chat", "POST", b"\xff")[0] == ask("/chat", "POST", b"x" * 999)[0] == 400


def test_it_reloads_under_load_and_refuses_what_it_cannot_queue(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from serve import Speller, complete_alone

    plait.seed(0)
    models, path = [Speller(), Speller()], tmp_path / "speller.safetensors"
    old, new = ((200, complete_alone(model, "get") + "\n") for model in models)
    plait.save(models[0], path)

    def client(number):
        if number == 0:
            assert ask("/admin/reload", "POST")[0] == 200
        return [ask("/get") for _ in range(5)]

    with server("--weights", path, "--max-queue", 1) as ask:
        assert ask("/get") == old != new
        plait.save(models[1], path)
        answers = [answer for answers in in_threads(16, client) for answer in answers]
        refused = sum(code == 503 for code, _ in answers)
        assert {answer for answer in answers if answer[0] != 503} <= {old, new}
        assert json.loads(ask("/admin/stats")[1])["refused"] == refused
        assert ask("/get") == new
        path.write_text("not a model")
        assert ask("/admin/reload", "POST")[0] == 500 and ask("/get") == new
