import csv

import numpy as np
import pandas as pd
import pytest

import jaxpomdp
from jaxpomdp.storage.spreadsheet import write_csv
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
        ["4x3", "left", "12", "a,b", "market2"],
    )
    write_csv(tmp_path / "names.csv", ["name", "value"], [(name, -1.5) for name in risky + safe])
    rows = list(csv.reader((tmp_path / "names.csv").open(encoding="utf-8-sig", newline="")))[1:]
    assert rows == [[name, "-1.5"] for name in [f"'{name}" for name in risky] + safe]


@pytest.mark.parametrize(
    "header", ["s,a,r,x", "State,Action,Reward,x", "obs,act,rew,state", "observation,action,reward,next_state"]
)
def test_columns_are_found_by_their_usual_names(read, header):
    """A state beside an observation is neither the message nor the next one."""
    assert read(f"{header}\n" + "dry,wait,1,u\nwet,pump,2,v\n" * 3) == [
        ["dry", "wet"] * 3,
        ["wait", "pump"] * 3,
        [1, 2] * 3,
    ]


def test_columns_can_be_named_or_ignored(read):
    text = "Tag,Wetter,Tat,Ertrag,step\n2,wet,pump,2,x\n1,dry,wait,1,y\n"
    columns = {"message": "wetter", "action": "Tat", "reward": "Ertrag", "time": "Tag", "step": None}
    assert read(text, columns=columns) == [["dry", "wet"], ["wait", "pump"], [1, 2]]
    for change, words in [
        ({"message": "Weter"}, "none is the message 'Weter'. Name it with --column message=NAME"),
        ({"user": "Tg"}, "log.csv:1: there is no column 'Tg' for the user"),
        ({"usr": "Tag"}, "No column has the role 'usr'"),
        ({"user": "Tag"}, "'Tag' is named as both"),
        ({"reward": None}, "cannot do without its reward"),
    ]:
        with pytest.raises(ValueError, match=words):
            read(text, columns=columns | change)


def test_an_error_far_down_names_its_line(read):
    with pytest.raises(ValueError, match="log.csv:1503: the reward 'x'"):
        read("message,action,reward\n\n" + "a,b,1\n" * 1500 + "a,b,x\n")


def test_a_handful_of_rewards_gives_no_interval():
    rng = np.random.default_rng(0)
    found = jaxpomdp.estimate(rng.integers(5, size=2000), rng.integers(2, size=2000), np.arange(2000) % 700 == 0)
    assert np.isinf(found.values.advantage_error).all()
    np.testing.assert_array_equal(found.improved_policy.table, found.logged_policy.table)


def test_a_data_frame_and_a_parquet_file_give_what_the_csv_does(tmp_path):
    pytest.importorskip("pyarrow")
    rng = np.random.default_rng(0)
    columns = {"obs": rng.choice(["a", "b"], 400), "action": rng.integers(2, size=400), "reward": rng.normal(size=400)}
    frame = pd.DataFrame(columns | {"timestamp": pd.date_range("2024-01-30", periods=400, freq="h", tz="UTC")})
    shuffled = frame.sample(frac=1, random_state=0)
    shuffled.to_csv(tmp_path / "log.csv")
    shuffled.to_parquet(tmp_path / "log.parquet")
    wanted = jaxpomdp.estimate(*columns.values()).values.advantage
    for source in shuffled, shuffled.set_index("timestamp"), tmp_path / "log.csv", tmp_path / "log.parquet":
        np.testing.assert_allclose(jaxpomdp.estimate(source).values.advantage, wanted)
    with pytest.raises(ValueError, match="The table:7: this row has no reward"):
        jaxpomdp.estimate(frame.assign(reward=frame.reward.mask(frame.index == 7)))


def test_savetxt_with_its_defaults_reads_like_a_clean_file(tmp_path, read):
    np.savetxt(tmp_path / "saved.txt", [[10, 1, 0.5], [2, 0, -3]], header="obs action reward")
    assert read((tmp_path / "saved.txt").read_text()) == [["10", "2"], ["1", "0"], [0.5, -3]]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_reset_rows_of_a_vector_environment_are_no_steps(mode):
    gymnasium = pytest.importorskip("gymnasium")
    lakes = gymnasium.make_vec("FrozenLake-v1", 2, "sync", {"autoreset_mode": mode})
    rng, seen, rows = np.random.default_rng(0), lakes.reset(seed=0)[0], []
    for _ in range(500):
        after, reward, done, *_ = lakes.step(actions := rng.integers(4, size=2))
        rows += zip(range(2), seen, actions, reward, after, done, strict=True)
        seen = after
    frame = pd.DataFrame(rows, columns=["env", "obs", "action", "reward", "next_obs", "terminated"])
    assert not {"5", "7", "11", "12"} & set(jaxpomdp.estimate(frame).messages)  # Nobody acts in a hole.
    if mode == "NextStep":
        with pytest.raises(ValueError, match="--reset-rows"):
            jaxpomdp.estimate(frame.drop(columns="next_obs"))
