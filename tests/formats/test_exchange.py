"""Policy graphs from other solvers, and models converted for them."""

import dataclasses
import json
import random
import re

import numpy as np
import pytest
from click.testing import CliRunner

import jaxpomdp
from jaxpomdp import Model, ModelFileError, exact
from jaxpomdp.cli.main import cli
from jaxpomdp.formats import policy_graph
from jaxpomdp.formats.source import Source
from tests.helpers import cesaro, dense, random_arrays, random_policy, shared

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def run(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False).stdout


def evaluated(model, policy, *flags):
    return json.loads(run("evaluate", model, "--policy", policy, "--json", *flags))


def test_the_public_graph_gives_its_expected_answers():
    answers = json.loads(shared("formats/expected.json").read_text())
    model, graph = shared("formats/pump.pomdp"), shared("formats/pump.pg")
    found = evaluated(model, graph)
    for key in "start_node", "average_reward", "discounted_value":
        assert found[key] == pytest.approx(answers["pump.pg"][key])
    best = evaluated(model, f"{graph}:{found['best_start_node']}")
    assert best["discounted_value"] == pytest.approx(answers["pump.alpha"]["value_at_start"])
    for name, words in ("pump.alpha", "alpha vectors"), ("pump.policy", "a SARSOP policy"):
        with pytest.raises(ModelFileError, match=words):
            evaluated(model, shared(f"formats/{name}"))


def test_a_graph_of_a_finite_horizon_is_refused_by_its_alpha_vectors(tmp_path):
    """Always listening for the tiger is worth -20, and after 20 epochs -20 (1 - 0.95²⁰)."""
    graph, alpha = tmp_path / "tiger.pg", tmp_path / "tiger.alpha"
    graph.write_text("0 0  0 0\n")
    with pytest.warns(UserWarning, match="taken for one that has converged"):
        assert evaluated("tiger", graph)["discounted_value"] == pytest.approx(-20)
    alpha.write_text("0\r\n-20.00001 -19.99999\r\n\r\n")
    assert evaluated("tiger", graph)["discounted_value"] == pytest.approx(-20)
    alpha.write_text("0\n" + f"{-20 * (1 - 0.95**20)} " * 2)
    with pytest.raises(ModelFileError, match=r"worth -12.83\d* at the start. After a finite horizon"):
        evaluated("tiger", graph)
    alpha.write_text("0\n-20\n")
    with pytest.raises(ModelFileError, match="2 values for each of the 1 nodes"):
        evaluated("tiger", graph)


@pytest.mark.parametrize("nodes", [1, 5, 60])
def test_a_graph_is_worth_what_its_dense_chain_is(tmp_path, nodes):
    T, O, R, start = random_arrays(nodes, sparsity=0.5)  # noqa: E741
    jaxpomdp.save(Model.from_arrays(T, O, R, start, discount=0.9), tmp_path / "model")
    rng = np.random.default_rng(nodes)
    action, following = rng.integers(3, size=nodes), rng.integers(nodes, size=(nodes, 3))
    np.savetxt(tmp_path / "graph", np.column_stack([np.arange(nodes), action, following]), "%d")
    matrix = np.einsum("nst,ntm,nmk->nskt", T[action], O[action], np.eye(nodes)[following]).reshape(nodes * 4, -1)
    reward = np.einsum("nst,ntm,nstm->ns", T[action], O[action], R[action]).ravel()
    discounted = np.linalg.solve(np.eye(nodes * 4) - 0.9 * matrix, reward).reshape(nodes, 4) @ start
    found = evaluated(tmp_path / "model", f"{tmp_path / 'graph'}:{nodes // 2}")
    assert found["discounted_value"] == pytest.approx(discounted[nodes // 2])
    assert found["average_reward"] == pytest.approx((cesaro(matrix) @ reward).reshape(nodes, 4)[nodes // 2] @ start)
    assert found["best_start_node"] == discounted.argmax()


def test_a_graph_is_judged_by_the_models_objective_even_if_it_never_finishes(tmp_path):
    (tmp_path / "door").write_text(
        "states: in out\nactions: stay go\nstart: in\nT: stay identity\nT: go : * : out 1\nR: * : in : * -1"
    )
    (tmp_path / "door.pg").write_text("0 0 0 X\n1 0 2 -\n2 1 X 2\n")
    values = [evaluated(tmp_path / "door", f"{tmp_path / 'door.pg'}:{node}") for node in (0, 1)]
    assert [(own["objective"], own["value"]) for own in values] == [("episode", None), ("episode", -2)]
    assert evaluated(tmp_path / "door", tmp_path / "door.pg", "--restart", 7)["value"] == -7


def test_a_table_is_no_graph_whatever_its_extension(tmp_path):
    (tmp_path / "listen.policy").write_text("[[1, 0, 0], [1, 0, 0]]")
    assert evaluated("tiger", tmp_path / "listen.policy")["average_reward"] == -1


def follow(text):
    model = jaxpomdp.load("tiger")
    return policy_graph.followed(model, policy_graph.read(Source("tiger.pg", text.encode()), model), 0)


@pytest.mark.parametrize(
    ("row", "kind", "words"),
    [
        ("1 0 0", "wrong_count", "2 messages"),
        ("1 3 0 0", "bad_index", "no 3"),
        ("1 0 0 9", "bad_index", "converged"),
        ("0 0 0 0", "duplicate", "line 1"),
        ("1 listen 0 0", "syntax", "'listen'"),
        ("1 0 X 0", "bad_index", "no next node"),
    ],
)
def test_faults_of_a_graph_name_their_line(row, kind, words):
    with pytest.raises(ModelFileError, match=words) as caught:
        follow(f"0 0 0 1\n{row}\n")
    assert (caught.value.kind, caught.value.line) == (kind, 2)


@pytest.mark.long
def test_mutated_graphs_give_a_value_or_our_own_error():
    rng, outcomes = random.Random(0), set()
    for _ in range(400):
        words = ["0", "0", "1", "2", "\n", "1", "1", "0", "0", "\n", "2", "2", "0", "0"]
        at = rng.randrange(len(words))
        words[at : at + rng.choice([0, 1, 1, 20])] = rng.choices([*words, "X", "-", "9" * 5000, "²", "#", "1.0"])
        try:
            assert np.isfinite(exact.average_reward(*follow(" ".join(words))))
            outcomes.add("value")
        except ModelFileError as error:
            outcomes.add(error.kind)
    assert len(outcomes) == 5


def assert_strict(text):
    """Only what the scanner of pomdp-solve knows, with the five lines that its grammar needs."""
    code = re.sub("#.*", "", text)
    assert text.isascii()
    assert re.findall(r"(?m)^(\w+):", code)[:5] == ["discount", "values", "states", "actions", "observations"]
    assert all(re.fullmatch(r"[A-Za-z][\w-]*:?|[*:]|-?\d+(\.\d*)?(e[+-]\d+)?", word) for word in code.split())


def converted(model, tmp_path):
    notes = jaxpomdp.save(model, tmp_path / "out.pomdp", strict=True)
    assert_strict((tmp_path / "out.pomdp").read_text())
    return jaxpomdp.load(tmp_path / "out.pomdp"), " ".join(notes)


def test_names_are_made_strict_and_a_discount_is_given(tmp_path):
    model = Model.from_arrays(
        *random_arrays(0),
        states=["P(0, 1)", "P[0,1]", "é", "गीला"],
        actions=["reset", "2", "go"],
        messages=["!a", "a", "_"],
    )
    again, notes = converted(model, tmp_path)
    assert (again.hash, again.discount) == (model.hash, 0.95)
    assert (again.actions, again.messages) == (("areset", "a2", "go"), ("not_a", "a", "o"))
    assert "'reset' is 'areset'" in notes and "no discount" in notes and "before the first action" in notes


def test_an_action_that_is_not_offered_becomes_one_that_is(tmp_path):
    T, _, R, start = random_arrays(1, messages=2)
    offered = np.array([[False, True, True], [True, False, False]])
    model = Model.from_arrays(T, np.eye(2)[[0, 1, 0, 1]], R, start, offered=offered, time_limit=5)
    with pytest.raises(ValueError, match="not offered"):
        jaxpomdp.save(model, tmp_path / "out.pomdp")
    again, notes = converted(model, tmp_path)
    policy = random_policy(0, again)
    merged = [[0, policy[0, :2].sum(), policy[0, 2]], [1, 0, 0]]
    assert exact.discounted_value(dataclasses.replace(again, discount=0.5), policy) == pytest.approx(
        exact.discounted_value(model, merged, 0.5)
    )
    assert exact.return_per_episode(again, policy) == pytest.approx(exact.return_per_episode(model, merged))
    assert again.discount == 1 and "not offered" in notes and "time limit of 5" in notes


@pytest.mark.parametrize(
    "property", ['Pmax=? [F<=9 "goal"]', "Pmin=? [x!=2 U x=1]", 'Rmin=? [F "goal"]', "Rmin=? [Cdiscount=0.9]"]
)
def test_a_propertys_value_is_the_converted_files(tmp_path, property):
    pytest.importorskip("stormpy")
    model = jaxpomdp.load(shared("formats/corridor.prism"), property=property, constants="slip=0.2")
    again, _ = converted(model, tmp_path)
    policy = exact.uniform_policy(model)
    assert again.discount == model.objective.discount
    assert exact.value(again, policy, model.objective) == pytest.approx(exact.value(model, policy, model.objective))


@pytest.mark.parametrize("name", ["out.pomdp", "out.pomdp.gz"])
def test_convert_replaces_only_its_own_files(tmp_path, name):
    out = tmp_path / name
    run("convert", "tmaze", out, "--memory", 2, "--first-message", "none")
    run("convert", "tiger", out)
    np.testing.assert_array_equal(dense(jaxpomdp.load(out))[2], dense(jaxpomdp.load("tiger"))[2])
    with pytest.raises(ValueError, match="an input"):
        run("convert", out, out)
    out.write_bytes(out.read_bytes() + b"\n")
    with pytest.raises(ValueError, match="not as jaxpomdp wrote it"):
        run("convert", "tiger", out)
    with pytest.raises(ValueError, match="POMDPX"):
        run("convert", "tiger", tmp_path / "out.pomdpx")
