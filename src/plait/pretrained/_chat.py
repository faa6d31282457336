"""Chat templates. They come with a model, so they run in Jinja's sandbox."""

import contextlib
import functools
import json
import re
import secrets
import weakref
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from plait._base import describe
from plait.pretrained._extra import require
from plait.pretrained._tokenizer import Tokenizer, checked_text

_NAME = "tokenize_chat"
_chats: "weakref.WeakKeyDictionary[Tokenizer, Chat]" = weakref.WeakKeyDictionary()


class Chat:
    """Renders messages and tokenizes them, so that only the template can write a special token.

    It has a tokenizer whose special tokens have secret spellings. Their usual spellings are hidden
    in the messages, so those that are left after rendering are the template's, and are respelled.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        # Digits pass unchanged through a template's filters and a tokenizer's normalizer.
        self._secret = secret = str(10**30 + secrets.randbelow(10**30))
        self._respelled = {
            token["content"]: f"<{secret}:{token['id']}>"
            for token in tokenizer.added
            if token["special"]
        }
        spellings = sorted(self._respelled, key=len, reverse=True)
        self._spelling = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._starts = {one[:length] for one in spellings for length in range(1, len(one))}
        self._longest = max(map(len, spellings), default=0)
        added: list[dict[str, Any]] = [
            token | {"content": self._respelled.get(token["content"], token["content"])}
            for token in tokenizer.added
        ]
        parts = json.loads(tokenizer.definition) | {"added_tokens": added, "post_processor": None}
        self._tokenizer = Tokenizer(json.dumps(parts))
        self._real_ids: dict[int | None, int] = {
            self._tokenizer.id_of(token["content"]): token["id"] for token in added
        }

    @staticmethod
    def of(tokenizer: Tokenizer) -> "Chat":
        """It is made at a model's first chat, and freed with its tokenizer."""
        if tokenizer not in _chats:
            _chats[tokenizer] = Chat(tokenizer)
        return _chats[tokenizer]

    def ids(self, template: str, trusted: Mapping[str, Any], given: Mapping[str, Any]) -> list[int]:
        """Both mappings hold variables for the template. The strings in `given` stay text."""
        (compiled, _), variables = _compiled(template), {**trusted, **self._hidden(given)}
        with _blaming_the_template():
            text = compiled.render(variables)
        text = self._spelling.sub(lambda found: self._respelled[found[0]], text)
        text = re.sub(rf"{self._secret}(\d{{7}})", lambda found: chr(int(found[1])), text)
        ids = self._tokenizer.ids(checked_text(_NAME, text))
        return [self._real_ids.get(number, number) for number in ids]

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hidden(item) for item in value]
        if isinstance(value, int | float | None):
            return value
        if not isinstance(value, str):
            raise TypeError(
                f"[{_NAME}] expected only strings, numbers, lists and dicts, got {describe(value)}"
            )
        # A spelling that is begun at the end could be finished by the next string.
        end = len(value.rstrip())
        places = {
            at for at in range(max(0, end - self._longest), end) if value[at:end] in self._starts
        }
        at = 0
        while found := self._spelling.search(value, at):
            places.add(found.start())
            at = found.start() + 1
        if not places:
            return value
        return "".join(
            f"{self._secret}{ord(one):07}" if at in places else one for at, one in enumerate(value)
        )


def checked_messages(messages: Any) -> Sequence[Mapping[str, Any]]:
    wanted = 'a list such as [{"role": "user", "content": "Hello"}]'
    if not isinstance(messages, list | tuple):
        raise TypeError(f"[{_NAME}] expected {wanted}, got {describe(messages)}")
    if not messages:
        raise ValueError(f"[{_NAME}] expected at least one message, got none")
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise TypeError(f"[{_NAME}] expected {wanted}, got {describe(message)} in it")
        if not message.get("role") or (
            message.get("content") is None and not message.get("tool_calls")
        ):
            raise ValueError(
                f"[{_NAME}] expected a role and a content, got {list(message)} in message {number}"
            )
    return messages


def check_variables(template: str, variables: Mapping[str, Any]) -> None:
    for name, value in variables.items():
        if value is not None and name not in _compiled(template)[1]:
            raise ValueError(f"[{_NAME}] expected no {name}, since the model's template ignores it")


@contextlib.contextmanager
def _blaming_the_template() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A template's expressions can raise anything.
        raise ValueError(f"[{_NAME}] the model's chat template failed: {error}") from error


@functools.lru_cache(16)
def _compiled(template: str) -> tuple[Any, set[str]]:
    """The template, with what `transformers` gives to templates, and the variables it reads."""
    environment = require("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    # These tags mark the assistant's text for training, and write nothing.
    template = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template)
    with _blaming_the_template():
        tree = environment.parse(template)
        names = {node.name for node in tree.find_all(require("jinja2.nodes").Name)}
        return environment.from_string(tree), names


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
