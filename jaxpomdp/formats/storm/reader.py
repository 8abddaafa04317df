"""Having Storm build a PRISM or DRN file, and taking the arrays out of what it built."""

import itertools
import re
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse

from jaxpomdp.checks.arguments import suggestion
from jaxpomdp.formats.source import Source, as_index, shown
from jaxpomdp.formats.storm import observables
from jaxpomdp.formats.storm.choices import Choices, as_model
from jaxpomdp.formats.storm.library import clean_copy, quiet, reported, storm
from jaxpomdp.formats.storm.properties import Question, asked
from jaxpomdp.models.model import Model
from jaxpomdp.models.rows import MAX_SIZE, Indices, check_sizes, numbered

UNNAMED = "unnamed"
OUT_OF_BOUNDS = "out_of_bounds"


def read_prism(source: Source, property: str | None, constants: str | None) -> Model:
    with quiet():
        program, observed = _program(source, constants), observables.declared(source)
        question = asked(source, property and observables.spelt_out(property, observed, program), program)
        built = _explored(source, program, question)
        values = observables.state_values(built, program)
        states = messages = observables.names(values) or numbered(built.nr_states)
        shows = np.arange(built.nr_states)
        if built.is_partially_observable:
            first, shows = _by_first_appearance(np.array(built.observations))  # Storm's numbers come from a hash.
            messages = observables.message_names(observed, program, values, first.tolist())
        return as_model(source, _choices(source, built, question, states, messages, shows), question)


def read_drn(source: Source, property: str | None) -> Model:
    header = source.text.partition("\n@model")[0]
    counts = {name: as_index(count) for name, count in re.findall(r"@nr_(states|choices)\s+([0-9]+)", header)}
    with source.blamed(None, "too_large"):  # Storm allocates what the header says.
        check_sizes(counts.get("states", 1), 1, 1, counts.get("choices", 1))
    with quiet():
        question, options = asked(source, property), storm().io.DirectEncodingParserOptions()
        options.build_choice_labeling = "choices" in counts  # Storm needs the count for that, and old files lack it.
        with clean_copy(source) as path, reported(source, "syntax", first_line=header.count("\n") + 2):
            built = storm().build_model_from_drn(path, options=options)
        _check_type(source, built.model_type.name)
        states = numbered(built.nr_states)
        seen, shows = np.unique(
            built.observations if built.is_partially_observable else range(len(states)), return_inverse=True
        )
        return as_model(source, _choices(source, built, question, states, tuple(map(str, seen)), shows), question)


def _check_type(source: Source, name: str) -> None:
    if name not in ("POMDP", "MDP"):
        cause = f"this model's type is {name}. A policy needs choices in discrete time: give a POMDP or an MDP."
        raise source.error(None, "unsupported", cause)


def _program(source: Source, constants: str | None) -> Any:
    has_holes = re.search(r"(?m)^[ \t]*hole\s", source.text)
    remedy = "A sketch with holes is a family of models: make each hole a constant." if has_holes else ""
    with clean_copy(source) as path, reported(source, "syntax", remedy=remedy):
        program = storm().parse_prism_program(path, prism_compatibility=True)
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
    _check_labels(source, question, [*(label.name for label in program.labels), "init", "deadlock"])
    # Given the whole property, Storm would stop at the goal, and the messages would depend on the property.
    options = storm().BuilderOptions(question.conditions)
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
    """Where each distinct key first stands, and each key's number in that order."""
    _, first, number = np.unique(keys, return_index=True, return_inverse=True)
    return np.sort(first), np.argsort(np.argsort(first))[number]


def _choices(
    source: Source, built: Any, question: Question, states: tuple[str, ...], messages: tuple[str, ...], shows: Indices
) -> Choices:
    matrix, labels = built.transition_matrix, built.labeling
    with source.blamed(None, "too_large"):
        check_sizes(len(states), 1, len(messages), matrix.nr_entries)
    _check_labels(source, question, sorted(labels.get_labels()))
    ends = np.cumsum([0, *(len(matrix.get_row(row)) for row in range(matrix.nr_rows))])
    entries = np.fromiter(((own.column, own.value) for own in matrix), [("to", int), ("chance", float)], ends[-1])
    owner = np.repeat(np.arange(len(states)), np.diff(built.nondeterministic_choice_indices))

    def labelled(label: str) -> Bool[np.ndarray, " states"]:
        return _marked(labels.get_states(label)) if labels.contains_label(label) else np.zeros(len(states), bool)

    def holds(formula: Any, default: bool) -> Bool[np.ndarray, " states"]:
        if formula is None:
            return np.full(len(states), default)
        with reported(source, "property", "the property"):
            return _marked(
                storm().model_checking(built, formula, force_fully_observable=True).get_truth_values_vector()
            )

    actions, action = _actions(built, owner)
    return Choices(
        states=states,
        actions=actions,
        messages=messages,
        shows=shows,
        initial=labelled("init"),
        safe=holds(question.safe, True),
        goal=holds(question.goal, False),
        broken=labelled(OUT_OF_BOUNDS) & built.has_state_valuations(),  # In DRN it is a label like any other.
        owner=owner,
        action=action,
        moves=sparse.csr_array((entries["chance"], entries["to"], ends), shape=(len(owner), len(states))),
        reward=_rewards(source, built, question, owner),
    )


def _marked(bits: Any) -> Bool[np.ndarray, " items"]:
    marked = np.zeros(bits.size(), bool)
    marked[np.fromiter(bits, np.int64)] = True
    return marked


def _check_labels(source: Source, question: Question, known: list[str]) -> None:
    for label in re.findall(r'"([^"]*)"', " ".join(map(str, question.conditions))):
        if label not in known:
            raise source.error(None, "property", f"the model has no label {label!r}. {suggestion(label, known)}")


def _actions(built: Any, owner: Indices) -> tuple[tuple[str, ...], Indices]:
    """Actions in the order of their first use. A state's second choice with the label go is the action go-2."""
    names = np.full(len(owner), UNNAMED, object)
    if built.has_choice_labeling():
        for label in sorted(built.choice_labeling.get_labels()):
            names[np.fromiter(built.choice_labeling.get_choices(label), np.int64)] = label
    numbers: dict[str, int] = {}
    action = []
    for _, group in itertools.groupby(zip(owner.tolist(), names, strict=True), lambda pair: pair[0]):
        used: dict[str, int] = {}
        for _, name in group:
            while name in used:
                used[name] += 1
                name = f"{name}-{used[name]}"
            used[name] = 1
            action.append(numbers.setdefault(name, len(numbers)))
    return tuple(numbers), np.array(action, np.int64)


def _rewards(source: Source, built: Any, question: Question, owner: Indices) -> Float[np.ndarray, " choices"]:
    if question.operator != "R":
        return np.full(len(owner), float(question.operator == "T"))
    structures, name = built.reward_models, question.structure
    if name is None and len(structures) != 1:
        labels = ", ".join(sorted(set(built.labeling.get_labels()) - {"init", "deadlock", OUT_OF_BOUNDS}))
        example = f'R{{"{min(structures)}"}}min' if structures else "Pmax"
        has = f"the rewards {', '.join(map(repr, sorted(structures)))}" if structures else "no rewards"
        cause = f"""the model has {has}. Say what counts, as in --property '{example}=? [F "goal"]'."""
        raise source.error(None, "property", cause + f" Its labels are: {labels}." * bool(labels))
    if name is not None and name not in structures:
        named = list(filter(None, structures))
        hint = suggestion(name, named) if named else "It has none that are named."
        raise source.error(None, "property", f"the model has no rewards {name!r}. {hint}")
    structure, reward = structures[min(structures) if name is None else name], np.zeros(len(owner))
    if structure.has_state_rewards:
        reward += np.array(structure.state_rewards)[owner]
    if structure.has_state_action_rewards:
        reward += structure.state_action_rewards
    return reward
