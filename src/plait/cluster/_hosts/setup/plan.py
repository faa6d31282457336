"""The changes that setup plans to make, and applying them."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from plait.cluster._hosts import ssh
from plait.cluster._hosts.check.finding import Finding, Mend
from plait.cluster._hosts.session import HostError

# Steps run in this order of topics.
_TOPICS = (
    *("permissions", "keys", "host keys", "logins"),
    *("packages", "folder", "export", "mount"),
    *("wheels", "environment", "plait"),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One change to one host. Steps of one `topic` run in parallel, unless they are `alone`."""

    topic: str
    host: str
    what: str
    act: Callable[[], object]
    needs: Sequence["Step"] = ()
    as_root: str | None = None
    alone: bool = False


@dataclasses.dataclass
class Plan:
    """`steps` are what setup will do, and `manual` is what it leaves to the user."""

    steps: list[Step] = dataclasses.field(default_factory=list)
    manual: list[Finding] = dataclasses.field(default_factory=list)

    def add(self, step: Step) -> Step:
        """Add a step, unless it depends on one that was left to the user."""
        if all(needed in self.steps for needed in step.needs):
            bisect.insort(self.steps, step, key=lambda it: _TOPICS.index(it.topic))
        return step

    def add_manual(self, topic: str, host: str, cause: str, mend: Mend) -> None:
        self.manual.append(Finding(topic, host, "failed", "", cause, mend))

    def apply(self) -> Iterator[tuple[Step, str | None]]:
        """Run the steps. Yields each as it finishes, with its error message or None."""
        done: set[Step] = set()
        for batch in self._batches():
            for step, failure in _run_at_once(batch, done):
                if failure is None:
                    done.add(step)
                yield step, failure

    def _batches(self) -> Iterator[list[Step]]:
        for _, group in itertools.groupby(self.steps, lambda step: step.topic):
            steps = list(group)
            yield [step for step in steps if not step.alone]
            yield from ([step] for step in steps if step.alone)


def _run_at_once(steps: list[Step], done: set[Step]) -> Iterator[tuple[Step, str | None]]:
    def attempt(step: Step) -> str | None:
        if not done.issuperset(step.needs):
            return "not tried, since it needs a step that failed"
        try:
            step.act()
        except (HostError, OSError) as error:
            return str(error)
        return None

    def attempt_all_on(host: str) -> list[tuple[Step, str | None]]:
        return [(step, attempt(step)) for step in steps if step.host == host]

    outcomes = ssh.on_each(dict.fromkeys(step.host for step in steps), attempt_all_on)
    return itertools.chain.from_iterable(outcomes.values())
