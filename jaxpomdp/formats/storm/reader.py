"""Having Storm build a PRISM or DRN file, and taking the arrays out of what it built."""

import contextlib
import itertools
import re
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse

from jaxpomdp.checks.arguments import suggestion
from jaxpomdp.formats.errors import ModelFileError
from jaxpomdp.formats.source import Source, as_index, shown
from jaxpomdp.formats.storm import observables
from jaxpomdp.formats.storm.choices import Choices, as_model
from jaxpomdp.formats.storm.library import clean_copy, quiet, reported, storm
from jaxpomdp.formats.storm.properties import Question, asked
from jaxpomdp.models.model import Model
from jaxpomdp.models.rows import MAX_SIZE, Indices, check_sizes, numbered

UNNAMED = "unnamed"
OUT_OF_BOUNDS = "out_of_bounds"


# What to change in a file that Storm cannot read, by the pattern that shows the cause.
PRISM_REMEDIES = {
    r"(?m)^[ \t]*hole\s": "A sketch with holes is a family of models: make each hole a constant.",
    r"\b(ma|smg|pta|ctmdp|player|endplayer|invariant|clock)\s*:(?!=)": "Storm reserves the name {}: rename it.",
}
DRN_REMEDIES = {
    r"(?m)^\s*\d+\s*:\s*\[": "Its chances are intervals, and each must be one number here.",
    r"(?m)^state \d+ \[[^\]]*\]\s*\{": "In the line of a state, put the {{observation}} before the [rewards].",
}


def read_prism(source: Source, property: str | None, constants: str | None) -> Model:
    with quiet():
        observed = observables.Observables(source.text)
        program = _program(source, observed, constants)
        question = asked(source, property and observed.spelt_out(property, program), program)
        built = _explored(source, program, question)
        values = observables.state_values(built, program)
        states = messages = observables.names(values) or numbered(built.nr_states)
        shows = np.arange(built.nr_states)
        if observed.is_pomdp:
            shown = observed.values(built)
            first, shows = _by_first_appearance(np.column_stack([shown, _labelled(built, OUT_OF_BOUNDS)]))
            messages = observed.message_names(shown[first])
            messages = messages if len(set(messages)) == len(first) else numbered(len(first))
        return as_model(source, _choices(source, built, question, states, messages, shows), question, property)


def read_drn(source: Source, property: str | None) -> Model:
    header, mark, body = source.text.partition("\n@model")
    counts = {name: as_index(count) for name, count in re.findall(r"@nr_(states|choices)\s+([0-9]+)", header)}
    with source.blamed(None, "too_large"):  # Storm allocates what the header says.
        check_sizes(counts.get("states", 1), 1, 1, counts.get("choices", 1))
    # Storm keeps the actions' names only if it is told how many choices there are, and old files do not say.
    choices = "" if "choices" in counts else "\n@nr_choices\n{}".format(len(re.findall(r"(?m)^\s*action\b", body)))
    # A label here can be any text, and in a property only a word.
    labels = re.findall(r'"([^"]*)"', property or "")
    aliases = {label: f"label_{index}" for index, label in enumerate(labels) if not re.fullmatch(r"\w+", label)}
    with quiet():
        spelt = property and re.sub(r'"([^"]*)"', lambda found: f'"{aliases.get(found[1], found[1])}"', property)
        question, options = asked(source, spelt), storm().io.DirectEncodingParserOptions()
        options.build_choice_labeling = True
        with (
            clean_copy(source, header + choices + mark + body) as path,
            reported(source, "syntax", remedy=_remedy(source, DRN_REMEDIES), first_line=header.count("\n") + 2),
        ):
            built = storm().build_model_from_drn(path, options=options)
        _check_type(source, built.model_type.name)
        _check_labels(source, list(aliases), sorted(built.labeling.get_labels()))
        for label, alias in aliases.items():
            built.labeling.add_label(alias)
            built.labeling.set_states(alias, built.labeling.get_states(label))
        states = numbered(built.nr_states)
        seen, shows = np.unique(
            built.observations if built.is_partially_observable else range(len(states)), return_inverse=True
        )
        found = _choices(source, built, question, states, tuple(map(str, seen)), shows)
        return as_model(source, found, question, property)


def _remedy(source: Source, remedies: dict[str, str]) -> str:
    code = re.sub(r"//.*", "", source.text)
    found = ((re.search(pattern, code), remedy) for pattern, remedy in remedies.items())
    return next((remedy.format(*match.groups()) for match, remedy in found if match), "")


def _check_type(source: Source, name: str) -> None:
    if name not in ("POMDP", "MDP"):
        cause = f"this model's type is {name}. A policy needs choices in discrete time: give a POMDP or an MDP."
        raise source.error(None, "unsupported", cause)


def _program(source: Source, observed: observables.Observables, constants: str | None) -> Any:
    def parsed(text: str) -> Any:
        with clean_copy(source, text) as path, reported(source, "syntax", remedy=_remedy(source, PRISM_REMEDIES)):
            return storm().parse_prism_program(path, prism_compatibility=True)

    def parses(text: str) -> bool:
        with contextlib.suppress(ModelFileError):
            return parsed(text) is not None
        return False

    program = parsed(observed.as_mdp(parses))
    try:
        kind = program.model_type.name
    except ValueError:  # stormpy has no name for these.
        kind = "a game or a timed automaton"
    _check_type(source, kind)
    names = [constant.name for constant in program.get_undefined_constants()]
    usage = f"Give --constants {','.join(f'{name}=...' for name in names)}" if names else "The file leaves none open."
    for name in re.findall(r"(\w+)\s*=", constants or ""):
        if name not in names:
            raise source.error(None, "constants", f"{shown(name)} is not an open constant. {usage}")
    with reported(source, "constants", "the constants", usage):
        program = storm().instantiate_constants(program, constants or "")[0]
    if missing := [constant.name for constant in program.get_undefined_constants()]:
        raise source.error(None, "constants", f"the file gives no value for {', '.join(missing)}. {usage}")
    return program


def _explored(source: Source, program: Any, question: Question) -> Any:
    developer = storm().developer
    _check_labels(source, question.labels, [*(label.name for label in program.labels), "init", "deadlock"])
    # Given a single formula, Storm would stop where that holds, and the messages would depend on the property.
    options = storm().BuilderOptions(2 * question.conditions)
    options.set_build_all_labels()
    options.set_build_all_reward_models()
    options.set_build_choice_labels()
    options.set_build_state_valuations()
    # Without this a variable wraps round in silence. Storm's other check also refuses sums that miss 1 by a rounding.
    options.set_add_out_of_bounds_state()
    limits = developer.ExplicitModelBuilderOptions()
    limits.exploration_state_limit = MAX_SIZE + 1
    with reported(source, "syntax"):
        description = developer.SymbolicModelDescription(program)
        built = developer.make_explicit_model_builder(description, options, None, limits).build()
    if built.nr_states > MAX_SIZE:
        raise source.error(None, "too_large", f"the model is too large: it has over {MAX_SIZE:,} states, the limit.")
    return built


def _by_first_appearance(keys: np.ndarray) -> tuple[Indices, Indices]:
    """Where each distinct row first stands, and each row's number in that order."""
    _, first, number = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    return np.sort(first), np.argsort(np.argsort(first))[number]


def _choices(
    source: Source, built: Any, question: Question, states: tuple[str, ...], messages: tuple[str, ...], shows: Indices
) -> Choices:
    matrix, labels = built.transition_matrix, built.labeling
    with source.blamed(None, "too_large"):
        check_sizes(len(states), 1, len(messages), matrix.nr_entries)
    _check_labels(source, question.labels, sorted(labels.get_labels()))
    ends = np.cumsum([0, *(len(matrix.get_row(row)) for row in range(matrix.nr_rows))])
    entries = np.fromiter(((cell.column, cell.value) for cell in matrix), [("to", int), ("chance", float)], ends[-1])
    counts = np.diff(built.nondeterministic_choice_indices)
    owner, names = np.repeat(np.arange(len(states)), counts), _choice_names(built, matrix.nr_rows)
    stays = names == observables.STAY
    kept, names[stays] = ~stays | (counts[owner] == 1), UNNAMED
    for state in owner[stays & kept].tolist():
        labels.add_label_to_state("deadlock", state)

    def holds(formula: Any, default: bool) -> Bool[np.ndarray, " states"]:
        if formula is None:
            return np.full(len(states), default)
        with reported(source, "property", "the property"):
            return _marked(
                storm().model_checking(built, formula, force_fully_observable=True).get_truth_values_vector()
            )

    structures = {name: paid[kept] for name, paid in _reward_structures(built, owner).items()}
    actions, action, repeated = _actions(names[kept], owner[kept])
    return Choices(
        states=states,
        actions=actions,
        messages=messages,
        shows=shows,
        initial=_labelled(built, "init"),
        safe=holds(question.safe, True),
        goal=holds(question.goal, False),
        broken=_labelled(built, OUT_OF_BOUNDS) & built.has_state_valuations(),  # In DRN it is a label like any other.
        owner=owner[kept],
        action=action,
        repeated=repeated,
        moves=sparse.csr_array((entries["chance"], entries["to"], ends), shape=(len(owner), len(states)))[kept],
        reward=_rewards(source, built, question, structures, int(kept.sum())),
        labels={label: _labelled(built, label) for label in sorted(set(labels.get_labels()) - {"init", OUT_OF_BOUNDS})},
        structures=structures,
    )


def _labelled(built: Any, label: str) -> Bool[np.ndarray, " states"]:
    labels = built.labeling
    return _marked(labels.get_states(label)) if labels.contains_label(label) else np.zeros(built.nr_states, bool)


def _marked(bits: Any) -> Bool[np.ndarray, " items"]:
    marked = np.zeros(bits.size(), bool)
    marked[np.fromiter(bits, np.int64)] = True
    return marked


def _check_labels(source: Source, labels: list[str], known: list[str]) -> None:
    for label in labels:
        if label not in known:
            raise source.error(None, "property", f"the model has no label {label!r}. {suggestion(label, known)}")


def _choice_names(built: Any, count: int) -> np.ndarray:
    names = np.full(count, UNNAMED, object)
    if built.has_choice_labeling():
        for label in sorted(built.choice_labeling.get_labels()):
            names[np.fromiter(built.choice_labeling.get_choices(label), np.int64)] = label
    return names


def _actions(names: np.ndarray, owner: Indices) -> tuple[tuple[str, ...], Indices, Bool[np.ndarray, " choices"]]:
    """Actions in the order of their first use, each choice's, and whether its state has had that name already.

    A state's second choice with the label go is the action go-2.
    """
    numbers: dict[str, int] = {}
    action, repeated = [], []
    for _, group in itertools.groupby(zip(owner.tolist(), names, strict=True), lambda pair: pair[0]):
        used: dict[str, int] = {}
        for _, name in group:
            repeated.append(name in used)
            while name in used:
                used[name] += 1
                name = f"{name}-{used[name]}"
            used[name] = 1
            action.append(numbers.setdefault(name, len(numbers)))
    return tuple(numbers), np.array(action, np.int64), np.array(repeated, bool)


def _reward_structures(built: Any, owner: Indices) -> dict[str, Float[np.ndarray, " choices"]]:
    structures = {}
    for name, structure in sorted(built.reward_models.items()):
        if not name.startswith(observables.SHOWN):
            structures[name] = np.zeros(len(owner))
            if structure.has_state_rewards:
                structures[name] += np.array(structure.state_rewards)[owner]
            if structure.has_state_action_rewards:
                structures[name] += structure.state_action_rewards
    return structures


def _rewards(
    source: Source, built: Any, question: Question, structures: dict[str, np.ndarray], count: int
) -> Float[np.ndarray, " choices"]:
    if question.operator != "R":
        return np.full(count, float(question.operator == "T"))
    name = question.structure
    if name is None and len(structures) != 1:
        labels = ", ".join(sorted(set(built.labeling.get_labels()) - {"init", "deadlock", OUT_OF_BOUNDS}))
        example = f'R{{"{min(structures)}"}}min' if structures else "Pmax"
        has = f"the rewards {', '.join(map(repr, sorted(structures)))}" if structures else "no rewards"
        cause = f"""the model has {has}. Say what counts, as in --property '{example}=? [F "goal"]'."""
        raise source.error(None, "property", f"{cause} Its labels are: {labels}." if labels else cause)
    if name is not None and name not in structures:
        named = list(filter(None, structures))
        hint = suggestion(name, named) if named else "It has none that are named."
        raise source.error(None, "property", f"the model has no rewards {name!r}. {hint}")
    return structures[min(structures) if name is None else name]
