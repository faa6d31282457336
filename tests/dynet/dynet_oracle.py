"""The real DyNet, in a child process that runs functions such as `dynet_programs` has."""

import os
import pickle
import subprocess
import sys
import traceback

import numpy as np


class Oracle:
    """DyNet aborts on some inputs, so the child is started again if it has died."""

    def __init__(self):
        self._child = None

    def run(self, program, *arguments):
        if self._child is None:
            command = [sys.executable, __file__, "--dynet-mem", "64"]
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        pickle.dump((program, arguments), self._child.stdin)
        self._child.stdin.flush()
        try:
            succeeded, result = pickle.load(self._child.stdout)
        except EOFError:
            self.close()
            succeeded, result = False, "DyNet crashed"
        assert succeeded, result
        return result

    def compare(self, program, *arguments, tolerance=2e-4):
        """The program must give the same on DyNet and on plait."""
        import plait.dynet

        assert_same(program(plait.dynet, *arguments), self.run(program, *arguments), tolerance)

    def close(self):
        if self._child is not None:
            self._child.communicate()
            self._child = None


def assert_same(ours, theirs, tolerance, where="result"):
    assert type(ours) is type(theirs), where
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs), where
        for key in theirs:
            assert_same(ours[key], theirs[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), f"{where}: {ours} and {theirs}"
        for at, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, tolerance, f"{where}[{at}]")
    elif isinstance(theirs, np.ndarray | float):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=where, strict=True)
    else:
        assert ours == theirs, where


def serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # DyNet prints notices.
    import dynet

    while sys.stdin.buffer.peek(1):
        program, arguments = pickle.load(sys.stdin.buffer)
        try:
            dynet.renew_cg()
            reply = True, program(dynet, *arguments)
        except Exception:
            reply = False, traceback.format_exc()
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
