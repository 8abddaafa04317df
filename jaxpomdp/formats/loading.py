"""Finding a model by path or by the name of a built-in problem."""

import dataclasses
import os

from jaxpomdp.checks.arguments import suggestion
from jaxpomdp.formats.pomdp.reader import read
from jaxpomdp.models.catalog import BUILT_IN, built_in
from jaxpomdp.models.model import Model
from jaxpomdp.storage.files import PathLike


def load(source: PathLike, *, property: str | None = None, constants: str | None = None) -> Model:
    """The model in a file, as written, or a built-in problem such as "4x3" or "tmaze:length=10".

    A cost model's sign is flipped. A file comes before a built-in problem of the same name.
    """
    text = os.fspath(source)
    name, _, arguments = text.partition(":")
    is_file = os.path.exists(text) and not os.path.isdir(text)
    if not is_file and name.lower() in BUILT_IN:
        model = built_in(name.lower(), arguments)
        return dataclasses.replace(model, name=text.lower())
    if not os.path.exists(text):
        raise FileNotFoundError(f"{text}: no such file, and no such built-in problem. {suggestion(name, BUILT_IN)}")
    return read(text)
