"""A POMDPX file as a tree of elements that know their lines."""

import dataclasses
from typing import Any
from xml.parsers import expat

from jaxpomdp.checks.arguments import suggestion
from jaxpomdp.formats.source import Source, shown

VALUES = ("ValueEnum", "NumValues")
FUNCTION = ("Var", "Parent", "Parameter")
CHILDREN = {
    "": ("pomdpx",),
    "pomdpx": (
        *("Description", "Discount", "Variable"),
        *("InitialStateBelief", "StateTransitionFunction", "ObsFunction", "RewardFunction"),
    ),
    "Variable": ("StateVar", "ObsVar", "ActionVar", "RewardVar"),
    "StateVar": VALUES,
    "ObsVar": VALUES,
    "ActionVar": VALUES,
    "InitialStateBelief": ("CondProb",),
    "StateTransitionFunction": ("CondProb",),
    "ObsFunction": ("CondProb",),
    "RewardFunction": ("Func",),
    "CondProb": FUNCTION,
    "Func": FUNCTION,
    "Parameter": ("Entry",),
    "Entry": ("Instance", "ProbTable", "ValueTable"),
}


@dataclasses.dataclass(slots=True)
class Element:
    tag: str
    line: int
    attributes: dict[str, str]
    children: list["Element"]
    text: str = ""

    def all(self, *tags: str) -> list["Element"]:
        return [child for child in self.children if child.tag in tags]


def parse(source: Source) -> Element:
    """The root. Namespaces are not looked at, since POMDPs.jl declares one that is malformed."""
    data = source.data.lstrip()  # SARSOP lets blank lines stand before the declaration.
    skipped = source.data.count(b"\n", 0, len(source.data) - len(data))
    parser = expat.ParserCreate()
    path = [Element("", 0, {}, [])]
    pieces: list[str] = []

    def start(tag: str, attributes: dict[str, str]) -> None:
        parent, line = path[-1], parser.CurrentLineNumber + skipped
        if parent.tag == "Description":
            path.append(parent)
            return
        if tag not in (allowed := CHILDREN.get(parent.tag, ())):
            place = f"within <{parent.tag}>" if parent.tag else "as the root of a POMDPX file"
            hint = suggestion(tag, allowed) if allowed else "Only text may."
            raise source.error(line, "unknown_keyword", f"the element {shown(tag)} cannot stand {place}. {hint}")
        if tag == "Parameter" and (kind := attributes.get("type", "TBL")).strip().upper() != "TBL":
            cause = f'a Parameter of type {shown(kind)} is not read. Write it as a table, with type="TBL", not as a '
            raise source.error(line, "unsupported", cause + 'decision diagram (type="DD").')
        pieces.clear()
        path.append(Element(tag, line, attributes, []))
        parent.children.append(path[-1])

    def end(_: str) -> None:
        element = path.pop()
        if element.tag not in CHILDREN:
            element.text = "".join(pieces)
        pieces.clear()

    def refuse_entity(name: str, *_: Any) -> None:
        cause = f"the entity {shown(name)} is not expanded. Write its text in its place, and remove the DOCTYPE."
        raise source.error(parser.CurrentLineNumber + skipped, "unsupported", cause)

    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = start, end, pieces.append
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    try:
        with source.blamed(1, "syntax"):  # An encoding of several bytes that expat lacks.
            parser.Parse(data, True)
    except expat.ExpatError as error:
        where = f", within the <{path[-1].tag}> of line {path[-1].line}" if len(path) > 1 else ""
        cause = f"this is not well-formed XML: {expat.ErrorString(error.code)} at column {error.offset + 1}{where}."
        raise source.error(error.lineno + skipped, "syntax", cause) from None
    except LookupError as error:
        raise source.error(1, "syntax", f"{error}. Save the file as UTF-8, and declare that.") from None
    return path[0].children[0]
