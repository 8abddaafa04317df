import itertools
import random
import re
import tracemalloc

import numpy as np
import pytest

import jaxpomdp
from jaxpomdp import ModelFileError
from tests.helpers import dense

CLEAN = """<?xml version="1.0" encoding="ISO-8859-1"?>
<pomdpx version="1.0">
<Discount>0.9</Discount>
<Variable>
<StateVar vnamePrev="was" vnameCurr="is" fullyObs="false"><ValueEnum>dry wet</ValueEnum></StateVar>
<ActionVar vname="do"><NumValues>2</NumValues></ActionVar>
<ObsVar vname="look"><ValueEnum>dull shiny</ValueEnum></ObsVar>
<RewardVar vname="pay"/>
</Variable>
<InitialStateBelief><CondProb><Var>was</Var><Parent>null</Parent><Parameter type="TBL">
<Entry><Instance>-</Instance><ProbTable>uniform</ProbTable></Entry>
</Parameter></CondProb></InitialStateBelief>
<StateTransitionFunction><CondProb><Var>is</Var><Parent>do was</Parent><Parameter>
<Entry><Instance>* - -</Instance><ProbTable>identity</ProbTable></Entry>
<Entry><Instance>a1 wet -</Instance><ProbTable>0.75 0.25</ProbTable></Entry>
</Parameter></CondProb></StateTransitionFunction>
<ObsFunction><CondProb><Var>look</Var><Parent>is</Parent><Parameter>
<Entry><Instance>- -</Instance><ProbTable>0.8 0.2 0.3 0.7</ProbTable></Entry>
</Parameter></CondProb></ObsFunction>
<RewardFunction><Func><Var>pay</Var><Parent>do was</Parent><Parameter>
<Entry><Instance>* wet</Instance><ValueTable>-2</ValueTable></Entry>
</Parameter></Func></RewardFunction>
</pomdpx>
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        path = tmp_path / "cellar.pomdpx"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return jaxpomdp.load(path)

    return read


def table(tag, variables, parents, entries):
    kind = "ValueTable" if tag == "Func" else "ProbTable"
    rows = (f"<Entry><Instance>{place}</Instance><{kind}>{numbers}</{kind}></Entry>\n" for place, numbers in entries)
    head = f"<Var>{variables}</Var><Parent>{parents or 'null'}</Parent>"
    return f"<{tag}>{head}<Parameter>{''.join(rows)}</Parameter></{tag}>"


def document(states, actions, observations, start, moves, shown, paid):
    """`states` has a name, a size and whether it is seen for each variable, and the other two a name and a size."""
    variables = [
        *(
            f'<StateVar vnamePrev="{name}0" vnameCurr="{name}1" fullyObs="{seen}">'
            f"<NumValues>{size}</NumValues></StateVar>"
            for name, size, seen in states
        ),
        *(f'<ActionVar vname="{name}"><NumValues>{size}</NumValues></ActionVar>' for name, size in actions),
        *(f'<ObsVar vname="{name}"><NumValues>{size}</NumValues></ObsVar>' for name, size in observations),
    ]
    sections = ("Variable", "InitialStateBelief", "StateTransitionFunction", "ObsFunction", "RewardFunction")
    parts = zip(sections, (variables, start, moves, shown, paid), strict=True)
    return "<pomdpx>" + "".join(f"<{tag}>{''.join(own)}</{tag}>\n" for tag, own in parts) + "</pomdpx>"


@pytest.mark.parametrize("seed", range(12))
def test_a_random_network_is_the_product_of_its_tables(read, seed):
    rng = np.random.default_rng(seed)
    sizes = {"x0": 2, "y0": 3, "z0": 2, "x1": 2, "y1": 3, "z1": 2, "p": 2, "q": 2, "m": 3, "n": 2}
    letters = dict(zip(sizes, "ssssssaaoo", strict=True))
    seen, senses = rng.random(3) < 0.4, ["m", "n"][: seed % 3]
    tables = {}

    def function(name, variables, candidates):
        """Entries with random wildcards, and the dense table that applying them one by one makes."""
        parents = [str(own) for own in rng.permutation(candidates) if rng.random() < 0.5]
        axes, entries = parents + variables, []
        whole = np.zeros([sizes[own] for own in axes])
        for count in range(4):
            words = [
                rng.choice(["*", "-", f"{letters[own]}{rng.integers(sizes[own])}"][: 3 if count else 2])
                for own in parents
            ]
            words += ["-"] * len(variables)
            numbers = rng.normal(size=[sizes[own] if word == "-" else 1 for own, word in zip(axes, words, strict=True)])
            if variables:
                own_axes = tuple(range(len(parents), len(axes)))
                numbers = np.exp(numbers) * (numbers >= np.minimum(0, numbers.max(own_axes, keepdims=True)))
                numbers /= numbers.sum(own_axes, keepdims=True)
            whole[tuple(slice(None) if w in "*-" else slice(int(w[1]), int(w[1]) + 1) for w in words)] = numbers
            entries.append((" ".join(words), " ".join(map(repr, np.ravel(numbers).tolist()))))
        tables[name] = axes, whole
        return table("CondProb" if variables else "Func", " ".join(variables) or name, " ".join(parents), entries)

    before, after = ["p", "q", "x0", "y0", "z0"], ["x1", "y1", "z1"]
    model = read(
        document(
            list(zip("xyz", (2, 3, 2), seen, strict=True)),
            [("p", 2), ("q", 2)],
            [(name, sizes[name]) for name in senses],
            [function("b1", ["z0", "x0"], ["y0"]), function("b2", ["y0"], [])],
            [
                function(f"t{at}", [own], before + after[at + 1 :])  # A table may come before its parents'.
                for at, own in enumerate(after)
            ],
            [function(f"o{at}", [own], ["p", "q", *after, *senses[:at]]) for at, own in enumerate(senses)],
            [function("r1", [], before), function("r2", [], before + after + senses)],
        )
    )
    grid = dict(zip(sizes, np.indices(list(sizes.values()), sparse=True), strict=True))
    order = before + after + senses

    def spread(letter, combine):
        parts = [whole[tuple(grid[own] for own in axes)] for name, (axes, whole) in tables.items() if name[0] == letter]
        total = np.zeros(list(sizes.values())) + combine.identity
        for part in parts:
            total = combine(total, part)
        total = total.transpose([list(sizes).index(own) for own in order + [o for o in "mn" if o not in senses]])
        return total[(..., *[0] * (2 - len(senses)))].reshape(4, 12, 12, -1)

    T, O, R, start = dense(model)  # noqa: E741
    np.testing.assert_allclose(start, spread("b", np.multiply)[0, :, 0, 0])
    np.testing.assert_allclose(T, spread("t", np.multiply)[..., 0])
    sensed, paid = spread("o", np.multiply)[:, 0], spread("r", np.add)
    shown = list(itertools.product(*(range(size) for size in np.array([2, 3, 2])[seen])))
    assert model.num_messages == len(shown) * sensed.shape[-1]
    for state, values in enumerate(itertools.product(range(2), range(3), range(2))):
        messages = shown.index(tuple(np.array(values)[seen])) * sensed.shape[-1] + np.arange(sensed.shape[-1])
        np.testing.assert_allclose(O[:, state, messages], sensed[:, state])
        np.testing.assert_allclose(R[:, :, state, messages], paid[:, :, state])
    np.testing.assert_allclose(model.mean_reward, np.einsum("ast,atm,astm->as", T, O, R), atol=1e-12)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("<?xml", "\n \n<?xml"),
        ("<?xml", "\ufeff<?xml"),
        ("<pomdpx", "<!-- states: actions: -->\n<pomdpx xmlns:='http://www.w3.org/2001/XMLSchema-instance' xsi:a='b'"),
        ("<Discount>", "<Description>A <b>wet</b> cellar &amp; a pump</Description><Discount>\n"),
        ("uniform", " Uniform\n"),
        ("<Var>was", "<Var>is"),
        ("a1 wet -", "1 1 -"),
        ("0.75 0.25", ".75 <!-- drains -->\t2.5E-1"),
    ],
)
def test_typed_forms_read_like_the_clean_file(read, old, new):
    assert read(CLEAN.replace(old, new)).hash == read(CLEAN).hash


def test_it_equals_the_same_model_in_the_text_format(read):
    text = """states: dry wet\nactions: a0 a1\nobservations: dull shiny\nT: * identity\nT: a1 : wet 0.75 0.25
    O: * 0.8 0.2 0.3 0.7\nR: * : wet : * : * -2"""
    ours, theirs = read(text), read(CLEAN)
    assert (ours.hash, ours.states, ours.actions, 0.9) == (theirs.hash, theirs.states, theirs.actions, theirs.discount)


@pytest.mark.parametrize(
    ("old", "new", "kind", "line", "words"),
    [
        ('"TBL"', '"DD"', "unsupported", 10, "DD"),
        ("<pomdpx", '<!DOCTYPE p [<!ENTITY a "0.9">]><pomdpx', "unsupported", 2, "entity 'a'"),
        ("</Discount>", "</discount>", "syntax", 3, "mismatched tag"),
        ("</pomdpx>\n", "", "syntax", 23, "<pomdpx> of line 2"),
        ("ISO-8859-1", "no-such", "syntax", 1, "encoding"),
        ("ObsFunction", "ObservationFunction", "unknown_keyword", 17, "Did you mean 'ObsFunction'"),
        ("0.9", "0,9", "syntax", 3, "with a point"),
        ("0.9", "1.5", "out_of_range", 3, "discount"),
        ("-2", "NaN", "syntax", 21, "needs a number"),
        ("a1 wet", "a1 wett", "unknown_name", 15, "Did you mean 'wet'"),
        ("a1 wet", "wet", "wrong_count", 15, "3 words"),
        ("0.75 0.25", "1", "wrong_count", 15, "2 numbers"),
        ("0.75 0.25", "0.75 0.2", "row_sum", 13, "is given do=a1, was=wet sum to 0.95"),
        ("* - -", "a1 - -", "row_sum", 13, "do=a0, was=dry sum to 0"),
        ("* - -", "* * -", "syntax", 14, "identity"),
        ("<Parent>is", "<Parent>was", "unknown_name", 17, "cannot stand"),
        ("<Parent>is", "<Parent>look", "duplicate", 17, "twice"),
        ("dry wet", "dry dry", "duplicate", 5, "twice"),
        (' vnameCurr="is"', "", "missing_header", 5, "vnameCurr"),
        ('"false"', '"yes"', "syntax", 5, "fullyObs"),
        (">2<", ">9999999999999<", "too_large", 6, "limit"),
    ],
)
def test_faults_name_their_line_and_cause(read, old, new, kind, line, words):
    with pytest.raises(ModelFileError, match=words) as caught:
        read(CLEAN.replace(old, new))
    assert (caught.value.kind, caught.value.line) == (kind, line)


def coins(count, parent=lambda at: ""):
    names = [f"c{at}_" for at in range(count)]
    tosses = [
        table("CondProb", f"{name}1", parent(at), [("* " * bool(parent(at)) + "-", "uniform")])
        for at, name in enumerate(names)
    ]
    start = [table("CondProb", f"{name}0", "", [("-", "1 0")]) for name in names]
    paid = [table("Func", "r", "go", [("*", "1")])]
    return document([(name, 2, False) for name in names], [("go", 2)], [], start, tosses, [], paid)


def test_variables_that_depend_on_each_other_are_refused(read):
    with pytest.raises(ModelFileError, match="depend on each other"):
        read(coins(2, lambda at: f"c{1 - at}_1"))


def peak_of(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("count", "what"), [(60, "states"), (15, "entries")])
def test_a_huge_product_is_refused_before_it_is_built(read, count, what):
    def refused():
        with pytest.raises(ModelFileError, match=f"too large.*{what}"):
            read(coins(count))

    assert peak_of(refused) < 2**24


def quarry(side, rocks):
    """RockSample's shape: a robot that knows its cell, hidden rocks, and a sensor whose table has all as parents."""
    cells, names, stars = side * side + 1, [f"rock{at}_" for at in range(rocks)], ["*"] * rocks
    sample, steps = f"a{rocks + 4}", (1, -1, side, -side, *[0] * (rocks + 1))

    def each(at):
        return " ".join([*stars[:at], "-", *stars[at + 1 :]])

    driving = [(f"a{a} s{s} s{(s + step) % cells}", 1) for a, step in enumerate(steps) for s in range(cells)]
    spoiling = [[("* * - -", "identity"), (f"{sample} s{at} * -", "1 0")] for at in range(rocks)]
    sensing = [(f"a{at + 4} s{s} {each(at)} -", "0.8 0.2 0.2 0.8") for at in range(rocks) for s in range(cells)]
    before, after = (" ".join(name + time for name in ["at", *names]) for time in "01")
    return document(
        [("at", cells, True), *((name, 2, False) for name in names)],
        [("go", rocks + 5)],
        [("sense", 2)],
        [table("CondProb", f"{name}0", "", [("-", "uniform")]) for name in ["at", *names]],
        [
            table("CondProb", "at1", "go at0", driving),
            *(table("CondProb", f"{name}1", f"go at0 {name}0", spoiling[at]) for at, name in enumerate(names)),
        ],
        [table("CondProb", "sense", f"go {after}", [(f"* * {' '.join(stars)} -", "1 0"), *sensing])],
        [table("Func", "r", f"go {before}", [(f"{sample} s{at} {each(at)}", "-10 20") for at in range(rocks)])],
    )


@pytest.mark.long
def test_a_model_of_rocksamples_size_stays_sparse(read):
    models = []
    assert peak_of(lambda: models.append(read(quarry(7, 8)))) < 2**27
    [model] = models
    assert (model.num_states, model.num_messages, model.transitions.nnz) == (12800, 100, 13 * 12800)
    assert model.mean_reward.sum() == 8 * 128 * 10


@pytest.mark.long
def test_mutated_files_give_a_model_or_our_own_error(read):
    rng, outcomes = random.Random(0), set()
    pieces = re.findall(r"<[^>]*>|[^<\s]+|\s", CLEAN)
    words = [at for at, piece in enumerate(pieces) if piece.strip() and piece[0] != "<"]
    extra = ["*", "-", "0", "1", "7", "1e400", "0,1", "null", "look", "is was", "&x;", "²", "\0", ""]
    for _ in range(1000):
        mutated = list(pieces)
        for at in rng.sample(words, rng.randint(0, 2)):
            mutated[at] = rng.choice([pieces[other] for other in words] + extra)
        text = "".join(mutated)
        if rng.random() < 0.5:  # Drop, double or empty a whole element.
            tag = rng.choice(re.findall(r"<(\w+)[^>/]*>", CLEAN))
            found = rng.choice(list(re.finditer(rf"(<{tag}\b[^>]*>).*?(</{tag}>)", text, re.DOTALL)))
            text = text[: found.start()] + rng.choice(["", found[0] * 2, found[1] + found[2]]) + text[found.end() :]
        try:
            assert np.isfinite(read(text).mean_reward).all()
            outcomes.add("model")
        except ModelFileError as error:
            assert error.line and "\n" not in str(error)
            outcomes.add(error.kind)
    assert len(outcomes) >= 9 and "model" in outcomes
