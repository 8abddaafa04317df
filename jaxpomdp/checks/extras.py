"""Optional dependencies."""

import importlib
from types import ModuleType


class MissingExtra(ImportError):
    """An optional dependency is not installed."""


def optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or give the line that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = {"cuda.core": "cuda-core"}.get(module, module.partition(".")[0])
        raise MissingExtra(
            f"This needs {package}. Install it with: pip install {package}  "
            f'(or, in a clone of jaxpomdp: pip install ".[{extra}]")'
        ) from error
