"""Errors that are caught both by what DyNet raises and by what a Python programmer expects."""

from plait._base import describe


class EmptyListError(AssertionError, ValueError):
    pass


class IndexTypeError(AssertionError, TypeError):
    pass


class OperandError(NotImplementedError, TypeError):
    pass


class ModelError(RuntimeError, ValueError):
    """A bad name or initializer, or a model file that is damaged or does not fit."""


class UnreadableFileError(RuntimeError, OSError):
    pass


def not_an_expression(owner: str, value: object) -> TypeError:
    return TypeError(f"[{owner}] expected an Expression, got {describe(value)}")
