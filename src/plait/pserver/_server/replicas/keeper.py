"""What a replica does unasked: it watches its partners, and catches up when it has been left out.

Watching tells a replacement of its job, and a stale shard that it is stale. And if a partner dies,
the watcher knows that it was in no later view.
"""

import contextlib
import math
import ssl
import threading
import time
from typing import NoReturn

from plait.pserver._client.links import Link
from plait.pserver._client.regrouping import Survey
from plait.pserver._errors import DisconnectedError, ServerError
from plait.pserver._server.barrier import Barrier
from plait.pserver._server.replicas.member import HEARTBEAT, Replica
from plait.pserver._server.replicas.transfer import Receiver
from plait.pserver._server.shard import Place, Run
from plait.pserver._server.updates import Push
from plait.pserver._views import View

_PAUSE = 0.05  # Between attempts, in seconds.
_TIMEOUT = 600.0  # For a shard that is there, but busy with a checkpoint.
_FEW_FLOATS = 1 << 20  # Training can wait for a pass of this size.
_FAILURES = (OSError, ServerError, MemoryError, ValueError)


def keep(replica: Replica, tls: ssl.SSLContext | None) -> NoReturn:
    """A job without replicas has no view, so for it this only sleeps."""
    with replica.changed:
        while (view := replica.view) is None:
            replica.changed.wait()
    for partner in view.partners(replica.index):
        threading.Thread(target=_watch, args=(replica, partner, tls), daemon=True).start()
    while True:
        with replica.changed:
            replica.changed.wait_for(lambda: not replica.is_current and not replica.shard.stopped)
        try:
            with contextlib.ExitStack() as cleanup:
                _CatchUp(replica, tls, cleanup).run()
        except _FAILURES as error:
            replica.problem = str(error)
            time.sleep(_PAUSE if isinstance(error, OSError) else HEARTBEAT)


def _watch(replica: Replica, partner: int, tls: ssl.SSLContext | None) -> NoReturn:
    while True:
        assert replica.view is not None
        link = Link(partner, replica.view.addresses[partner], tls, HEARTBEAT)
        with contextlib.closing(link), contextlib.suppress(*_FAILURES):
            link.open()
            _watch_until_closed(replica, partner, link)
        time.sleep(_PAUSE)


def _watch_until_closed(replica: Replica, partner: int, link: Link) -> None:
    state = None
    while True:
        assert replica.view is not None
        view, settings = replica.view.to_json(), replica.shard.shared_settings
        request = {"op": "watch", "view": view, "index": partner, "settings": settings}
        news = link.ask_unless_closed(request | {"seen": state})
        with replica.changed:
            if news is None:
                # An orderly end comes after all that was sent, so no later promise was missed.
                if state is not None:
                    replica.ended[state["boot"]] = state["promised"]
                return
            state, replica.watched[partner] = news, news["boot"]
            replica.ended.pop(state["boot"], None)
            if state["view"] is not None:
                replica.learn(View.from_json(state["view"]), replica.index)


class _CatchUp:
    def __init__(
        self, replica: Replica, tls: ssl.SSLContext | None, cleanup: contextlib.ExitStack
    ) -> None:
        assert replica.view is not None
        self._replica, self.index, self._cleanup = replica, replica.index, cleanup
        self._view, self._tls = replica.view, tls
        self._receivers: dict[int, Receiver] = {}

    def run(self) -> None:
        survey = self._survey()
        assert survey.view is not None
        view = self._view = survey.view
        if self.index in survey.current:  # Only the last step of an earlier attempt failed.
            survey.regroup()
            return
        survey.check_copies()
        for part in view.parts_of(self.index):
            source = self._link(next(s for s in view.copies(part) if s in survey.current))
            source.open()
            source.watch()
            self._receivers[part] = Receiver(source, view.run, part, len(view.members))
        last, moved = math.inf, self._copy_changes()
        while _FEW_FLOATS < moved < 0.75 * last:
            last, moved = moved, self._copy_changes()
        self._survey().regroup(joiner=self)

    def finish(self, survey: Survey) -> None:
        """Make the last pass, while the current copies are frozen and settled."""
        view, shard = self._view, self._replica.shard
        sources = {receiver.source.index for receiver in self._receivers.values()}
        if survey.view is None or survey.view.run != view.run or sources - {*survey.current}:
            raise DisconnectedError("[pserver] a shard that was being copied is no longer current")
        self._copy_changes(survey)
        parts = {part: receiver.tables for part, receiver in self._receivers.items()}
        pending: dict[int, Push] = {}
        for receiver in self._receivers.values():
            state, pushes = receiver.finish()
            for rank, push in pushes.items():
                pending.setdefault(rank, []).extend(push)
        barrier = Barrier(shard.settings, parts)
        barrier.imitate(state, pending)
        place = Place(self.index, len(view.members))
        with shard.lock:
            if self._replica.is_current:  # A restore has overtaken this.
                raise DisconnectedError("[pserver] this shard is current already")
            shard.switch_to(Run(view.run, view.base, view.job, place, barrier, parts, frozen=True))

    def _copy_changes(self, locked: Survey | None = None) -> int:
        spoken = time.monotonic()

        def stay_in_touch() -> None:
            nonlocal spoken
            if time.monotonic() - spoken > HEARTBEAT / 2:
                spoken = time.monotonic()
                for receiver in self._receivers.values():  # A shard drops an idle stranger.
                    receiver.source.ask({"op": "hello"})
                if locked is not None:
                    locked.hold()

        return sum(each.copy_changes(stay_in_touch) for each in self._receivers.values())

    def _survey(self) -> Survey:
        survey = Survey([self._link(s) for s in range(len(self._view.members))], self._view)
        survey.greet(also=[self.index])
        if self.index not in survey.states:
            raise survey.errors[self.index]
        return survey

    def _link(self, shard: int) -> Link:
        link = Link(shard, self._view.addresses[shard], self._tls, _TIMEOUT)
        self._cleanup.callback(link.close)
        return link
