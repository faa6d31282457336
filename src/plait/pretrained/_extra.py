import importlib
from typing import Any


def require(module: str) -> Any:
    """One of the libraries of the extra, imported when it is first needed."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"[pretrained] needs {module}, which comes with the extra plait[pretrained]",
            name=module,
        ) from error
