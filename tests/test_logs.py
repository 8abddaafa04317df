import csv

import numpy as np
import pytest

import jaxpomdp
from jaxpomdp import Model, exact
from jaxpomdp.storage.spreadsheet import write_csv
from tests.helpers import assert_mean, random_arrays, random_policy
from tests.test_estimators import unfolded

CLEAN = "message,action,reward\ndry,wait,0.5\nwet,pump,-1250.25\ndry,pump,2\nwet,wait,0.125\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        log = jaxpomdp.read_log(tmp_path / "log.csv", **options)
        return [[column.names[code] for code in column.codes] for column in log[:2]] + [log.rewards.tolist()]

    return read


def test_estimates_equal_the_unfolded_sum():
    rng = np.random.default_rng(0)
    messages, actions, rewards = rng.choice(["b", "a"], 50), rng.integers(9, 11, 50), rng.normal(size=50) + 1000
    found = jaxpomdp.estimate(messages, actions, rewards, discount=0.8)
    assert (found.messages, found.actions) == (("a", "b"), ("9", "10"))
    discounts = np.full(50, 0.8)
    wanted = [[unfolded((messages == m) & (actions == a), rewards, discounts) for a in (9, 10)] for m in "ab"]
    np.testing.assert_allclose(found.values.action_value, wanted)
    np.testing.assert_allclose(found.values.message_value, [unfolded(messages == m, rewards, discounts) for m in "ab"])


def test_estimates_are_right_their_errors_honest_and_the_policy_better():
    T, O, R, start = random_arrays(0)  # noqa: E741
    model, rng, runs = Model.from_arrays(T, O, R, start), np.random.default_rng(0), 200
    policy = 0.5 * random_policy(0, model) + 0.5 / 3

    def draw(rows):
        return (rng.random((runs, 1)) > rows.cumsum(axis=1)).sum(axis=1)

    state, message, rows = np.zeros(runs, int), np.zeros(runs, int), []
    for _ in range(8000):
        action = draw(policy[message])
        after = draw(T[action, state])
        seen = draw(O[action, after])
        rows.append((message, action, R[action, state, after, seen]))
        state, message = after, seen
    found = [jaxpomdp.estimate(*log) for log in np.transpose(rows, (2, 1, 0))]
    assert_mean([own.values.advantage for own in found], exact.values(model, policy).advantage, resolution=0.05)
    for name in "advantage", "action_value", "message_value", "mean_reward":
        values, errors = (np.array([getattr(own.values, field) for own in found]) for field in (name, f"{name}_error"))
        np.testing.assert_allclose(values.std(axis=0), np.sqrt((errors**2).mean(axis=0)), rtol=4.5 / np.sqrt(2 * runs))
    assert all(
        exact.average_reward(model, own.improved_policy) > exact.average_reward(model, own.logged_policy)
        for own in found
    )


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        EUROPEAN,
        EUROPEAN.replace("1250", "1.250"),
        EUROPEAN.replace("-1250", "\N{MINUS SIGN}1\N{NO-BREAK SPACE}250"),
        "sep=;\n" + EUROPEAN,
        CLEAN.replace("-1250.25", '"-1,250.25"'),
        CLEAN.replace("message,action,reward", '"Messages",ACTION , Reward'),
        "Cellar, week 3,,\n\n" + CLEAN.replace("\nwet", "\n,,\n\nwet") + ",,\n",
        "".join(f"{number},{line},\n" for number, line in enumerate(CLEAN.splitlines())),
    ],
)
def test_spreadsheet_exports_read_like_the_clean_file(read, text):
    assert read(text) == [["dry", "wet", "dry", "wet"], ["wait", "pump", "pump", "wait"], [0.5, -1250.25, 2, 0.125]]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN.replace("0.5", "0,5"), "log.csv:2: this row has more cells"),
        (CLEAN.replace("pump,2", "pump,"), "log.csv:4: this row has no reward"),
        (CLEAN.replace("pump,2", "pump,nan"), "log.csv:4: the reward 'nan' is not a number"),
        (CLEAN + "Total,,12\n", "log.csv:6: this row has no action"),
        (CLEAN.replace("dry,pump", "Dry,pump"), "'Dry' and 'dry' differ only in letter case"),
        (CLEAN.replace("dry,pump", "dry.,pump"), "'dry' and 'dry.' differ only"),
        (EUROPEAN.replace("0,125", "0.125"), "log.csv:5: .* decimal mark"),
        ("message;action;reward\na;b;1,250\n", "log.csv:2: '1,250' could hold decimals or thousands"),
        ("message,action,reward,Reward\na,b,1,2\n", "two columns called 'reward'"),
        ("message,action,reward\n", "no rows"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_faults_and_ambiguities_name_their_cause(read, text, words):
    with pytest.raises(ValueError, match=words):
        read(text)


def test_spaces_of_any_kind_are_one_space(read):
    assert read("message,action,reward\na b,go,1\na\N{NO-BREAK SPACE} b,go,1")[0] == ["a b", "a b"]


def test_options_settle_an_ambiguity(read):
    assert read("message;action;reward\na;b;1,250\n", decimal=",")[2] == [1.25]
    assert read("message;action;reward\na;b;1,250\n", decimal=".")[2] == [1250]
    assert read(CLEAN.replace("dry,pump", "Dry,pump"), exact_names=True)[0] == ["dry", "wet", "Dry", "wet"]


def test_names_written_to_csv_stay_text(tmp_path):
    risky, safe = (
        ["=1+1", "@SUM(A1)", "-x", "+x", "\t=x", "007", "1-2", "1e5", "Mar1", "TRUE"],
        ["4x3", "left", "12", "a,b"],
    )
    write_csv(tmp_path / "names.csv", ["name", "value"], [(name, -1.5) for name in risky + safe])
    rows = list(csv.reader((tmp_path / "names.csv").open(encoding="utf-8-sig", newline="")))[1:]
    assert rows == [[name, "-1.5"] for name in [f"'{name}" for name in risky] + safe]
