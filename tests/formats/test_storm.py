import json
import random
import re
import subprocess
import sys

import numpy as np
import pytest

import jaxpomdp
from jaxpomdp import ModelFileError, exact
from jaxpomdp.exact.problem import pose
from jaxpomdp.formats.storm import reader
from tests.helpers import ENVIRONMENT, command, shared

stormpy = pytest.importorskip("stormpy")

LADDER = """// A ladder whose rungs feel alike.
pomdp
const int top;
observables lit endobservables
observable "up" = rung=top;
observable "half" = floor(rung/3);
module climber
  rung : [0..top] init 0;
  lit : bool init false;
  [light] !lit -> (lit'=true);
  [climb] lit & rung<top -> 0.5:(rung'=rung+1) + 0.5:(rung'=0);
  [wait] lit & rung<top -> true;
endmodule
label "goal" = rung=top;
rewards "effort"
  [climb] true : 1;
endrewards
"""
DRN = """@type: POMDP
@parameters

@reward_models
cost
@nr_states
2
@nr_choices
3
@model
state 0 {7} [1] init
\taction (try) [2]
\t\t0 : 0.75
\t\t1 : 0.25
\taction (try) [0]
\t\t0 : 1
state 1 {3} [0] goal
\taction __NOLABEL__ [0]
\t\t1 : 1
"""
EFFORT = 'R{"effort"}min=? [F "goal"]'


@pytest.fixture
def read(tmp_path):
    def read(text, property=None, constants=None):
        (tmp_path / "sketch.templ").write_bytes(text.encode())
        return jaxpomdp.load(tmp_path / "sketch.templ", property=property, constants=constants)

    return read


def value(model, policy):
    """In the property's own terms."""
    problem = pose(model)
    return problem.objective.sign * exact.value(problem.model, policy, problem.objective)


def random_task(seed, start):
    """A POMDP in PRISM, a policy by name, and the chain that it induces in PRISM too. Chances are whole weights."""
    rng, size = np.random.default_rng(seed), 7
    shows, offers = np.arange(size) % 3, ["ab", "bc", "abc"]
    policy = [{action: int(rng.integers(at == 0, 3)) for at, action in enumerate(own)} for own in offers]
    commands, chain, pays, paid = [], [], [], []
    for state in range(size):
        weights, branches = policy[shows[state]], []
        for action, weight in weights.items():
            targets = [state] * 2 if state == 5 and seed % 2 else rng.integers(size, size=2)
            share, reward = f"{weight}/{sum(weights.values())}", rng.integers(1, 4) * (state < 6)
            targets = [6, 6] if state == 6 and seed % 3 else targets
            commands.append(f"[{action}] s={state} -> 1/4:(s'={targets[0]}) + 3/4:(s'={targets[1]});")
            branches.append(f"{share}/4:(s'={targets[0]}) + {share}*3/4:(s'={targets[1]})")
            pays.append(f"[{action}] s={state} : {reward};")
            paid.append(f"s={state} : {share}*{reward};")
        chain.append(f"[] s={state} -> {' + '.join(branches)};")

    def program(kind, commands, rewards):
        lines = [kind, f"module m s : [0..6] init {start};", *commands, 'endmodule label "goal" = s=6;']
        return "\n".join([*lines, 'rewards "r" s=1 : 2;', *rewards, "endrewards"])

    return program('pomdp observable "o" = mod(s, 3);', commands, pays), policy, program("dtmc", chain, paid)


@pytest.mark.long
@pytest.mark.parametrize(
    "property",
    [
        'Pmax=? [F "goal"]',
        'Pmin=? [s!=2 U "goal" | s=4]',
        'Pmax=? [F<=3 "goal"]',
        'Pmin=? [!(s=3) U<2*2 "goal"]',
        'R{"r"}min=? [F "goal"]',
        'Rmax=? [F "goal"]',
        'Tmin=? [F "goal"]',
        "Rmin=? [C<=4]",
        "Rmax=? [C]",
        "Rmin=? [LRA]",
        "Rmax=? [Cdiscount=0.5]",
    ],
)
def test_values_are_storms_on_the_induced_chain(read, tmp_path, property):
    found = []
    for seed in range(10):
        text, policy, chain = random_task(seed, start=6 if seed == 9 else 0)
        (tmp_path / "chain.prism").write_text(chain)
        program = stormpy.parse_prism_program(tmp_path / "chain.prism")
        question = stormpy.parse_property(re.sub("min|max", "", property), program)
        induced = stormpy.build_model(program, [question])
        wanted = stormpy.model_checking(induced, question).get_value(induced.initial_states[0])
        try:
            model = read(text, property)
            table = np.array([[policy[int(name[2:])].get(own, 0) for own in model.actions] for name in model.messages])
            found.append(value(model, table / table.sum(axis=1, keepdims=True)))
        except ValueError as error:
            assert wanted == np.inf and re.search("infinite|no episodes", str(error))
        else:
            assert found[-1] == pytest.approx(wanted, rel=1e-4, abs=1e-6), seed
    assert len(set(np.round(found, 6))) >= 3


@pytest.mark.long
def test_the_short_corridor_takes_its_known_steps():
    answers = json.loads(shared("formats/expected.json").read_text())["corridor.prism"]
    for constants in "slip=0", "slip=0.2":
        model = jaxpomdp.load(shared("formats/corridor.prism"), property=answers["property"], constants=constants)
        solution = exact.solve(pose(model), effort=0.1)
        assert solution.uniform == pytest.approx(answers[constants]["uniform"])
        assert solution.best.value == pytest.approx(answers[constants]["best"])
        assert solution.deterministic.value == -np.inf


def test_messages_are_named_by_what_they_show_and_offer_their_own_actions(read):
    model = read(LADDER, EFFORT, "top=4")
    assert model.messages == ("half=0", "lit,half=0", "lit,half=1", "lit,up,half=1")
    assert [[model.actions[at] for at in np.flatnonzero(row)] for row in model.offered] == [
        ["light"],
        ["climb", "wait"],
        ["climb", "wait"],
        ["unnamed"],
    ]
    assert read(LADDER, 'Pmax=? [F<=top "up"]', "top=4").messages == model.messages
    assert value(model, exact.uniform_policy(model)) == pytest.approx(2**5 - 2)  # Tosses until four heads in a row.
    assert value(model, np.eye(4)[[0, 2, 2, 3]]) == np.inf  # Waiting is free, but never arrives.


def test_a_model_may_use_the_operators_of_properties_as_names(read):
    renamed = LADDER.replace("lit", "X").replace('"up" = rung=top', '"up" = F') + "formula F = rung=top;"
    assert read(renamed, EFFORT, "top=4").hash == read(LADDER, EFFORT, "top=4").hash


def test_an_mdp_shows_its_state(read):
    model = read(re.sub("observable.*", "", LADDER).replace("pomdp", "mdp"), EFFORT, "top=2")
    assert model.messages == model.states and model.num_states == 4


def test_a_drn_file_keeps_its_observations_numbers(read):
    model = read(DRN, 'Rmin=? [F "goal"]')
    assert (model.messages, model.actions) == (("3", "7"), ("(try)", "(try)-2", "unnamed"))
    assert value(model, [[0, 0, 1], [0.5, 0.5, 0]]) == pytest.approx(8 * (1 + 1))


@pytest.mark.parametrize(("old", "new"), [("\n", " \r\n"), ("@type", "\ufeff// É\n@type"), ("@nr_choices\n3\n", "")])
def test_typed_forms_read_like_the_clean_file(read, old, new):
    models = [read(text, 'Rmin=? [F "goal"]') for text in (DRN, DRN.replace(old, new))]
    assert [value(model, exact.uniform_policy(model)) for model in models] == pytest.approx([16, 16])


@pytest.mark.parametrize(
    ("old", "new", "property", "constants", "kind", "line", "words"),
    [
        ("0.5:(rung'=0)", "0.5 (rung'=0)", EFFORT, "top=2", "syntax", 11, 'expecting ":"'),
        ("const int top;", "hole int top in {1,2};", EFFORT, None, "syntax", 3, "holes"),
        ("0.5:(rung'=0)", "0.4:(rung'=0)", EFFORT, "top=2", "row_sum", None, "'climb'.*sum to 0.9"),
        ("rung+1", "rung+4", EFFORT, "top=3", "out_of_range", None, "'climb'.*range"),
        ("true : 1", "true : 1/rung", EFFORT, "top=3", "out_of_range", None, "not finite"),
        ("[wait] lit & rung<top", "[wait] lit & rung=0", EFFORT, "top=2", "offers", None, "look alike"),
        ("(lit'=true)", "(lit'=3)", EFFORT, "top=2", "syntax", 10, "(?i)illegal"),
        ("pomdp", "dtmc", EFFORT, "top=2", "unsupported", None, "DTMC"),
        ("", "", EFFORT, None, "constants", None, "--constants top="),
        ("", "", EFFORT, "top=2,rung=1", "constants", None, "'rung' is not an open constant"),
        ("", "", EFFORT, "top=1.5", "constants", None, "1.5"),
        ("", "", "Pmax=? [F goal]", "top=2", "property", None, "double quotes"),
        ("", "", 'Pmax=? [F "gaol"]', "top=2", "property", None, "Did you mean 'goal'"),
        ("", "", 'R{"efort"}min=? [C]', "top=2", "property", None, "Did you mean 'effort'"),
        ("", "", 'P>=0.5 [F "goal"]', "top=2", "property", None, "Pmax=?"),
        ("", "", 'Pmax=? [G !"goal"]', "top=2", "property", None, "1 minus"),
        ("", "", 'Pmax=? [F>=2 "goal"]', "top=2", "property", None, "not supported"),
        ("", "", 'Pmax=? [F{"effort"}<=2 "goal"]', "top=2", "property", None, "not supported"),
        ("", "", 'Pmax=? [F P>0.5 [X "goal"]]', "top=2", "property", None, "not supported"),
        ("", "", 'Pmax=? [F<=0 "goal"]', "top=2", "property", None, "at least 1"),
        ("", "", f"{EFFORT}; {EFFORT}", "top=2", "property", None, "one property"),
        ("", "", "Rmin=? [F rung=9]", "top=2", "property", None, "infinite"),
        ("endrewards", 'endrewards rewards "b" true : 1; endrewards', None, "top=2", "property", None, "'b', 'effort'"),
    ],
)
def test_faults_are_one_line_with_the_cause(read, capfd, old, new, property, constants, kind, line, words):
    with pytest.raises(ModelFileError, match=words) as caught:
        read(LADDER.replace(old, new) if old else LADDER, property, constants)
    assert (caught.value.kind, caught.value.line) == (kind, line)
    assert "\n" not in str(caught.value) and capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("old", "new", "kind", "line"),
    [
        ("1 : 0.25", "5 : 0.25", "syntax", 14),
        (" init", "", "missing_header", None),
        ("\n2", "\n2000000000", "too_large", None),
    ],
)
def test_faults_of_a_drn_file_have_the_files_own_lines(read, old, new, kind, line):
    with pytest.raises(ModelFileError) as caught:
        read(DRN.replace(old, new))
    assert (caught.value.kind, caught.value.line) == (kind, line)


def test_exploring_stops_at_the_limit(read, monkeypatch):
    monkeypatch.setattr(reader, "MAX_SIZE", 100)
    with pytest.raises(ModelFileError, match="over 100 states"):
        read(LADDER, EFFORT, "top=1000000000")


@pytest.mark.long
@pytest.mark.parametrize(("text", "constants"), [(LADDER, "top=3"), (DRN, None)], ids=["prism", "drn"])
def test_mutated_files_give_a_model_or_our_own_error(read, text, constants):
    rng, outcomes = random.Random(0), set()
    for _ in range(200):
        whole = re.findall(r"\w+|\W", f'{text}\0Rmin=? [F "goal"]')
        at = rng.randrange(len(whole))
        whole[at : at + rng.choice([0, 1, 1, 4])] = rng.choices([*whole, "-1", "9", "é"], k=rng.randint(0, 1))
        mutated, _, property = "".join(whole).rpartition("\0")
        try:
            assert np.isfinite(read(mutated, property, constants).mean_reward).all()
            outcomes.add("model")
        except ModelFileError as error:
            assert "\n" not in str(error)
            outcomes.add(error.kind)
    assert {"model", "syntax", "property"} <= outcomes


@pytest.mark.long
def test_the_command_shows_a_cost_and_keeps_storm_off_stdout(tmp_path):
    (tmp_path / "ladder").write_text(
        LADDER.replace("const int top;", "const int top; const int U = 1;")
    )  # Storm warns.
    line = ("evaluate", tmp_path / "ladder", "--property", EFFORT, "--constants", "top=2")
    assert json.loads(command(*line, "--json").stdout)["value"] == pytest.approx(-6)
    assert re.search(r"expected cost\nvalue +6\n", command(*line).stdout)


@pytest.mark.long
def test_only_storms_formats_need_stormpy(tmp_path):
    (tmp_path / "ladder.prism").write_text(LADDER)
    script = (
        "import sys; sys.modules['stormpy'] = None; import jaxpomdp as j; j.save(j.load('tiger'), 'tiger.pomdp'); "
        "print(j.load('tiger.pomdp').name); j.load('ladder.prism')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=ENVIRONMENT, cwd=tmp_path)
    assert done.stdout == "tiger\n" and ".[storm]" in done.stderr.splitlines()[-1]
