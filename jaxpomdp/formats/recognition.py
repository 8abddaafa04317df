"""Telling a file's format from its content, or else from its extension."""

import re
from typing import NamedTuple

from jaxpomdp.formats.source import Source, unpacked

HEAD = 2**20  # Characters. Every format shows itself before its tables.
COMMENT = re.compile(r"(?:#|//).*|<!--(?s:.*?)(?:-->|\Z)")


class Format(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    mark: str  # A pattern that is found in its text once comments are gone.
    instead: str = ""  # What to do, if it is not read as a model.


_NO_CONTROLLER = (
    "Vectors over beliefs are neither a model nor a finite controller. Give the model that was solved, and score a "
    "policy graph of it (pomdp-solve's .pg) with evaluate --policy."
)
DEC_POMDP = Format(
    "a Dec-POMDP",
    (".dpomdp",),
    r"^[ \t]*agents[ \t]*:",
    "jaxpomdp has one agent. If yours may share what they see, write a .pomdp file of joint actions and observations.",
)
SARSOP_POLICY = Format("a SARSOP policy", (".policy",), r"\A\s*+(?:<\?.*?\?>\s*+)?<Policy\b", _NO_CONTROLLER)
POMDPX = Format("a POMDPX file", (".pomdpx", ".xml"), r"\A\s*+<[?!A-Za-z]")
DRN = Format("a DRN file", (".drn",), r"^[ \t]*@type:")
POMDP = Format("a .POMDP file", (), r"\A(?is:(?=.*?^[ \t]*states\s*+:)(?=.*?^[ \t]*actions\s*+:))")
PRISM = Format("a PRISM file", (".prism", ".nm", ".pm", ".templ"), r"\bendmodule\b|\A\s*+(?:pomdp|mdp)\s*+$")
JANI = Format("a JANI model", (".jani",), r'"jani-version"', "Export it as DRN with Storm, and give that file.")
JSON = Format("a JSON file", (), r"\A\s*+[\[{]", "It is no model. A policy goes after evaluate --policy.")
PROPERTIES = Format(
    "a list of properties",
    (".props", ".pctl"),
    r"\A\s*+[PR](?:\{.*?\})?(?:min|max)\s*+=\s*+\?",
    "Give the model's file, and the text of one property with --property.",
)
ALPHA = Format(
    "a file of alpha vectors", (".alpha",), r"\A(?:\s*+\d++[ \t]*+\n[-+.\deE \t]++$)++\s*+\Z", _NO_CONTROLLER
)
POLICY_GRAPH = Format(
    "a policy graph",
    (".pg",),
    r"\A\s*+\d++[ \t]++\d++(?:[ \t]++[-\dX]++)++[-\dX\s]*+\Z",
    "It is no model: give the model's file, and this one with evaluate --policy.",
)
# The first to match wins: a Dec-POMDP has the lines of a .POMDP file too, and a SARSOP policy is XML.
FORMATS = (DEC_POMDP, SARSOP_POLICY, POMDPX, DRN, POMDP, PRISM, JANI, JSON, PROPERTIES, ALPHA, POLICY_GRAPH)


def format_of(source: Source) -> Format:
    """A file that shows no sign of any format is taken for a .POMDP file, whose reader then says what is wrong."""
    head = COMMENT.sub("", source.text[:HEAD])
    return next((form for form in FORMATS if re.search(form.mark, head, re.MULTILINE)), by_suffix(source.path))


def by_suffix(path: str) -> Format:
    return next((form for form in FORMATS if unpacked(path).suffix.lower() in form.suffixes), POMDP)


def refuse(source: Source, form: Format) -> None:
    if form.instead:
        raise source.error(None, "unsupported", f"this is {form.name}. {form.instead}")
