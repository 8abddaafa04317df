"""Naming a PRISM model's states and messages by the values of their variables.

Storm decides which states look alike. But stormpy 2.0 gives no access to what a program declares observable, and its
valuations of observations repeat the first `observable "name" = ...` for all others, so the names come from the text.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxpomdp.formats.source import Source
from jaxpomdp.formats.storm.library import expression
from jaxpomdp.models.rows import numbered

DECLARATION = re.compile(r'\bobservables\b([\w\s,]*?)\bendobservables\b|\bobservable\s*"([^"]*)"\s*=([^;]*);')
Values = Mapping[str, Sequence[int]]


def declared(source: Source) -> dict[str, str]:
    """The text of each observable, by its name."""
    found: dict[str, str] = {}
    for variables, name, text in DECLARATION.findall(re.sub(r"//.*", "", source.text)):
        found |= {name: " ".join(text.split())} if name else {word: word for word in re.findall(r"\w+", variables)}
    return found


def spelt_out(property: str, observables: Mapping[str, str], program: Any) -> str:
    """PRISM lets an observable stand in a property as a label does. Storm does not."""

    def replace(found: re.Match) -> str:
        is_observable = found[1] in observables and not program.has_label(found[1])
        return f"({observables[found[1]]})" if is_observable else found[0]

    return re.sub(r'\{[^}]*\}|"([^"]*)"', replace, property)


def state_values(built: Any, program: Any) -> Values:
    """In the order of their names: stormpy gives a set, and a saved policy needs the same names in every run."""
    valuations = built.state_valuations
    variables = {variable.name: variable for variable in valuations.get_all_variables()}
    declared = variables.keys() & {variable.name for variable in program.variables}
    return {name: valuations.get_values_states(variables[name]) for name in sorted(declared)}


def message_names(observables: Mapping[str, str], program: Any, values: Values, states: list[int]) -> tuple[str, ...]:
    """`states` has one for each message. Where names cannot be had, numbers serve."""
    manager = program.expression_manager

    def evaluated(text: str) -> list[int]:
        if text in values:
            return [values[text][state] for state in states]
        formula, results = expression(text, program), {}
        variables = list(formula.get_variables())
        keys = [tuple(values[variable.name][state] for variable in variables) for state in states]
        for key in set(keys):
            literals = (manager.boolean(own) if isinstance(own, bool) else manager.integer(own) for own in key)
            closed = formula.substitute(dict(zip(variables, literals, strict=True)))
            results[key] = closed.evaluate_as_bool() if formula.has_boolean_type() else closed.evaluate_as_int()
        return [results[key] for key in keys]

    try:
        found = names({name: evaluated(text) for name, text in observables.items()})
    except RuntimeError:  # A model may use a name, such as F, that is an operator to the parser of properties.
        found = ()
    return found if len(set(found)) == len(states) else numbered(len(states))


def names(values: Values) -> tuple[str, ...]:
    """Such as "x=2,lit". What is false goes unsaid, unless nothing else is left to say."""
    nothing = ",".join(f"!{name}" for name in values)
    return tuple(
        ",".join(
            name if own is True else f"{name}={own}" for name, own in zip(values, row, strict=True) if own is not False
        )
        or nothing
        for row in zip(*values.values(), strict=True)
    )
