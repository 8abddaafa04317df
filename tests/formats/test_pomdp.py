import gzip
import json
import random
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpomdp
from jaxpomdp import Model, ModelFileError, exact
from tests.helpers import SHARED, dense, random_arrays, shared

EXPECTED = [
    pytest.param(index.parent / name, answer, id=name)
    for folder in ("cases", "models", "formats")
    for index in SHARED.glob(f"{folder}/expected.json")
    for name, answer in json.loads(index.read_text()).items()
    if "refused" in answer or "n_states" in answer  # The others are a policy graph and a property, which have tests.
]
CLEAN = """discount: 0.9
values: cost
states: dry wet
actions: wait pump
observations: dull shiny
start: 0.25 0.75
T: wait
0.5 0.5
0.0 1.0
T: pump uniform
O: *
0.8 0.2
0.3 0.7
R: * : wet : * : * 2
R: pump : * : dry : shiny -1.5
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        path = tmp_path / "cellar.pomdp"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return jaxpomdp.load(path)

    return read


@pytest.mark.parametrize(("path", "answer"), EXPECTED)
def test_public_files_give_their_expected_answers(path, answer):
    if "refused" in answer:
        name, named, _ = answer["refused"].partition(", named as such")
        with pytest.raises(ModelFileError, match=path.name) as caught:
            jaxpomdp.load(path)
        assert name in caught.value.cause or not named
        assert (caught.value.kind, caught.value.line) == ("unsupported" if named else name, answer.get("line"))
        return
    if path.suffix in (".prism", ".drn"):
        pytest.importorskip("stormpy")
    model = jaxpomdp.load(path)
    assert (model.num_states, model.num_actions) == (answer["n_states"], answer["n_actions"])
    assert model.num_messages == (answer["n_observations"] or answer["n_states"])
    uniform = exact.uniform_policy(model)
    m, a = np.indices(uniform.shape)
    probe = 1 + (3 * m + 5 * a + m * a) % 7
    found = [
        *exact.average_reward(model, [uniform, probe / probe.sum(axis=1, keepdims=True)]),
        exact.discounted_value(model, uniform, 0.95),
    ]
    probed = answer.get("probe_with_least_informative_first_message", answer["probe_average_reward"])
    wanted = [answer["uniform_average_reward"], probed, answer["uniform_discounted_value"]]
    np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-10)
    if "values" in answer:
        assert (model.discount, model.values) == (answer["discount"], answer["values"])
        assert ("tie" in (exact.obstacle(model, "average") or "")) == answer["average_reward_is_flat"]


@pytest.mark.parametrize(
    "name",
    [
        "pump.pomdp",
        "pump.pomdpx",
        "pump.prism",
        "pump.drn",
        "pump.alpha",
        "pump.policy",
        "pump.pg",
        "two-agents.dpomdp",
    ],
)
@pytest.mark.parametrize("other", ["sketch.templ", "model", "model.pomdp.gz"])
def test_a_format_is_known_by_its_content(tmp_path, name, other):
    def outcome(path):
        try:
            return jaxpomdp.load(path).hash
        except ModelFileError as error:
            assert error.kind == "unsupported"
            return error.cause

    if name.endswith((".prism", ".drn")):
        pytest.importorskip("stormpy")
    data = shared(f"formats/{name}").read_bytes()
    (tmp_path / other).write_bytes(gzip.compress(data) if other.endswith(".gz") else data)
    assert outcome(tmp_path / other) == outcome(shared(f"formats/{name}"))


def test_words_of_other_formats_do_not_mislead(read):
    assert read("# agents: 2\n# <pomdpx> endmodule\n" + CLEAN.replace("wet", "endmodule")).hash == read(CLEAN).hash


def test_only_storms_formats_take_a_property(read, tmp_path):
    read(CLEAN)
    for source in "tiger", tmp_path / "cellar.pomdp":
        with pytest.raises(ValueError, match="takes no property"):
            jaxpomdp.load(source, property='Pmax=? [F "goal"]')
        with pytest.raises(ValueError, match="takes no constants"):
            jaxpomdp.load(source, constants="N=1")


@pytest.mark.parametrize(
    "name", ["Pump(0,1)", "_0_1_", "(0, 1)", "At[(1, 2),b]", "{'x': 1}", "2a", "x=1.5", "a/b", "→"]
)
def test_names_of_other_programs_are_read_and_saved(read, tmp_path, name):
    model = read(CLEAN.replace("wet", name).replace("0.25 0.75", name).replace(" : ", ":"))
    assert model.states == ("dry", name) and model.hash == read(CLEAN.replace("0.25 0.75", "wet")).hash
    jaxpomdp.save(model, tmp_path / "copy.pomdp")
    assert jaxpomdp.load(tmp_path / "copy.pomdp").states == model.states


def test_numbers_from_one_are_names_and_never_indices(read):
    text = CLEAN.replace("dry", "1").replace("wet", "2")
    assert read(text).hash == read(CLEAN).hash
    with pytest.raises(ModelFileError, match="named 1 to 2.*'0'"):
        read(text.replace("* : 1 :", "* : 0 :"))


@pytest.mark.parametrize(
    ("names", "quoted"),
    [
        ("s:0 s:1", "s:0"),
        ("dry wet:1", "wet:1"),
        ("dry wet*", "wet*"),
        ("0,1 1,1", "0,1 1,1"),
        ("x,0 x,1", "x,0"),
        ("x,a x,b", "x,b"),
        ("dry Pump(0", "Pump(0"),
        ("dry 7", "7"),
        ("2 1", "2 1"),
        ('dry "very wet"', '"very'),
        ("dry wet // rooms", "//"),
    ],
)
def test_an_ambiguous_name_is_quoted_as_typed_beside_the_rule(read, names, quoted):
    with pytest.raises(ModelFileError, match="only inside brackets") as caught:
        read(CLEAN.replace("dry wet", names))
    assert repr(quoted) in caught.value.cause and caught.value.line == 3


def test_a_file_means_what_it_says(read):
    T, O, R, start = dense(read(CLEAN))  # noqa: E741
    np.testing.assert_array_equal(T, [[[0.5, 0.5], [0, 1]], [[0.5, 0.5], [0.5, 0.5]]])
    np.testing.assert_array_equal(O, [[[0.8, 0.2], [0.3, 0.7]]] * 2)
    np.testing.assert_array_equal(start, [0.25, 0.75])
    wanted = np.zeros((2, 2, 2, 2))
    wanted[:, 1], wanted[1, :, 0, 1] = -2, 1.5
    np.testing.assert_array_equal(R, wanted)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("\n", "  \n\n"),
        (" ", "\N{NO-BREAK SPACE}"),
        (" : ", ":"),
        ("discount", "\ufeffDiscount"),
        ("states:", "STATES :"),
        ("values: cost", "Values: Costs"),
        ("uniform", "UNIFORM"),
        ("T:", "t:"),
        ("dry wet", "dry, wet"),
        ("dry wet", "dry;wet;"),
        ("0.5 0.5", "0.5,0.5,"),
        ("0.0 1.0", "0, 1"),
        ("-1.5", "\N{MINUS SIGN}1.5"),
        ("-1.5", "- 15e-1"),
        ("wet", "गीला"),
        ("wet", "Start"),
        ("dull", "Identity"),
        ("\nT: wait", " # a\x0cb\x85c\nT: wait"),
    ],
)
def test_typed_forms_read_like_the_clean_file(read, old, new):
    assert read(CLEAN.replace(old, new)).hash == read(CLEAN).hash


def test_a_declared_name_wins_over_a_keyword_in_another_case(read):
    text = CLEAN.replace("wet", "Uniform").replace("0.25 0.75", "Uniform")
    np.testing.assert_array_equal(read(text).start, [0, 1])


@pytest.mark.parametrize(
    ("old", "new", "kind", "line", "words"),
    [
        ("discount", "My cellar\ndiscount", "syntax", 1, "comment"),
        ("discount", "Cellar: a model\ndiscount", "unknown_keyword", 1, "comment"),
        ("0.5 0.5", "0,5 0,5", "syntax", 8, "decimal"),
        ("0.9", "0,9", "syntax", 1, "decimal"),
        ("* : wet", "* : wett", "unknown_name", 14, "Did you mean 'wet'"),
        ("* : wet", "* : Wet", "unknown_name", 14, "Did you mean 'wet'"),
        ("* : wet", "* : " + "9" * 5000, "bad_index", 14, "past the end"),
        ("* 2", "* nan", "syntax", 14, "number"),
        ("* 2", "* 1e999", "out_of_range", 14, "overflows"),
        (" -1.5\n", "", "wrong_count", 15, "needs 1 number"),
        ("T: pump uniform", "T: pump reset", "syntax", 10, "row of T"),
        ("T: pump uniform", "R: pump 1 2", "syntax", 10, "needs a state"),
        ("T: pump uniform", "", "row_sum", None, "action 'pump', state 'dry' sum to 0.*no unavailable actions"),
        ("dry wet", "[dry, wet]", "bad_names", 3, "one name or a list"),
        ("values: cost", "values: cost\nvalues: cost", "duplicate", 3, "twice"),
        ("dry wet", "", "bad_names", 3, "nothing"),
        ("dry wet", "2000000000", "too_large", 3, "limit"),
    ],
)
def test_faults_name_their_line_and_cause(read, old, new, kind, line, words):
    with pytest.raises(ModelFileError, match=words) as caught:
        read(CLEAN.replace(old, new))
    assert (caught.value.kind, caught.value.line) == (kind, line)


def test_a_small_file_cannot_ask_for_a_huge_table(read):
    with pytest.raises(ModelFileError, match="limit"):
        read("states: 100000\nactions: 2\nT: * uniform")


def test_other_encodings_and_broken_gzip_are_refused(read, tmp_path):
    with pytest.raises(ModelFileError, match="UTF-8"):
        read(CLEAN.encode("utf-16"))
    (tmp_path / "cut.pomdp.gz").write_bytes(gzip.compress(CLEAN.encode())[:-9])
    with pytest.raises(ModelFileError, match="gzip"):
        jaxpomdp.load(tmp_path / "cut.pomdp.gz")


def test_rewards_are_kept_as_rules(read):
    text = "states: 3000\nactions: 6\nobservations: 100\nT: * identity\nO: * : * : 7 1\n"
    text += "R: * : * : * : * 1\nR: 2 : 5 : 5 : 7 9"
    tracemalloc.start()
    mean = read(text).mean_reward
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert mean.sum() == 6 * 3000 + 8
    assert peak < 6 * 3000 * 3000 * 8  # Less than a dense T, let alone a dense R.


@given(
    st.integers(0, 10**6),
    st.integers(1, 5),
    st.integers(1, 3),
    st.integers(1, 4),
    st.sampled_from(["", ".gz"]),
    st.data(),
)
def test_a_saved_model_reads_back_the_same(tmp_path_factory, seed, states, actions, messages, suffix, data):
    T, O, R, start = random_arrays(seed, states, actions, messages, sparsity=0.6)  # noqa: E741
    R = R[tuple(slice(data.draw(st.sampled_from([1, None]))) for _ in range(4))]
    model = Model.from_arrays(T, O, R, start, actions=["é", "b-2", "Reset"][:actions], discount=0.5)
    path = tmp_path_factory.mktemp("saved") / f"model.pomdp{suffix}"
    jaxpomdp.save(model, path)
    again = jaxpomdp.load(path)
    assert (again.states, again.actions, again.messages, again.discount) == (
        model.states,
        model.actions,
        model.messages,
        0.5,
    )
    assert again.hash == model.hash
    assert jaxpomdp.with_restarts(again).hash == jaxpomdp.with_restarts(model).hash


def test_costs_and_wrapped_models_read_back_the_same(read, tmp_path):
    cellar = read(CLEAN)
    for model in cellar, jaxpomdp.with_memory(cellar, 2), jaxpomdp.with_history(jaxpomdp.load("tiger"), 2):
        jaxpomdp.save(model, tmp_path / "copy.pomdp")
        assert jaxpomdp.load(tmp_path / "copy.pomdp").hash == model.hash


def test_a_name_that_the_format_cannot_hold_is_changed_and_said(tmp_path):
    model, path = Model.from_arrays(*random_arrays(0), actions=["go left", "b", "c"]), tmp_path / "model.pomdp"
    [note] = jaxpomdp.save(model, path)
    assert "'go left' is 'go_left'" in note and jaxpomdp.load(path).actions == ("go_left", "b", "c")
    jaxpomdp.save(model, path, names=False)
    assert jaxpomdp.load(path).hash == model.hash


@pytest.mark.long
def test_mutated_files_give_a_model_or_our_own_error(read):
    rng, outcomes = random.Random(0), set()
    words = CLEAN.replace("\n", " \n ").split(" ")
    extra = [
        "*",
        ":",
        "-",
        "+",
        ",",
        "0",
        "1",
        "7",
        "1e400",
        "0,1",
        "identity",
        "reset",
        "start",
        "include",
        "exclude",
        "#",
        "²",
        "(",
        "P(0, 1)",
        "a:b",
        "1 2",
        "\0",
    ]
    for _ in range(3000):
        mutated = list(words)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(mutated) + 1)
            mutated[at : at + rng.choice([0, 1, 1, 3, 200])] = rng.choices(words + extra, k=rng.randint(0, 2))
        try:
            assert np.isfinite(read(" ".join(mutated)).mean_reward).all()
            outcomes.add("model")
        except ModelFileError as error:
            outcomes.add(error.kind)
    assert len(outcomes) >= 10 and "model" in outcomes
