import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import jaxpomdp
from jaxpomdp import exact
from tests.helpers import ENVIRONMENT, ROOT, as_json, command, command_json


def test_help_does_not_import_jax():
    script = "import sys; from jaxpomdp.cli.main import main; main(); assert 'jax' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True, env=ENVIRONMENT)
    assert done.returncode == 0 and "train" in done.stdout


@pytest.mark.long
def test_train_as_a_user_runs_it():
    fields = command_json("train", "4x3", "--seeds", "5", "--steps", "2e4")
    np.testing.assert_allclose(fields["average_reward"], exact.average_reward(jaxpomdp.load("4x3"), fields["policy"]))
    assert len(fields["average_reward"]) == 5 and fields["steps_per_second"] > 0
    assert fields["uniform"] < max(fields["average_reward"])
    assert (fields["best_found"], fields["upper_bound"]) == pytest.approx((0.047944, 0.139016), abs=1e-6)
    missing = command("info", "nowhere.pomdp")
    assert (missing.returncode, missing.stdout, missing.stderr.count("\n")) == (2, "", 1)


@pytest.mark.long
def test_train_prints_a_bar_a_summary_and_the_policy_with_its_names(run):
    code, out, err = run("train 4x3 --seeds 8 --steps 20000")
    assert code == 0 and "100%" in err
    assert all(words in out for words in ("neither", "north", "-0.049066", "regret", "score", "upper bound"))
    assert "95%" in out and "95%" not in run("train 4x3 --seeds 2 --steps 2000")[1]


@pytest.mark.long
@pytest.mark.parametrize(
    "flags",
    [
        "tmaze:2",
        "tmaze:2 --discount 0.9",
        "tmaze:2 --objective average",
        "tiger --restart 4 --history 2",
        "4x3 --discount 0.9 --first-message none",
    ],
)
def test_evaluate_gives_the_policy_of_solve_the_value_that_it_printed(run, flags):
    solved = as_json(run, f"solve {flags} --effort 0.3 --save-policy best.json")
    evaluated = as_json(run, f"evaluate {flags} --policy best.json")
    assert (evaluated["objective"], evaluated["value"]) == (
        solved["objective"],
        pytest.approx(solved["value"], rel=1e-12),
    )


@pytest.mark.long
@pytest.mark.parametrize(
    "line",
    [
        "solve cat.pomdp --save-policy cat.pomdp",
        "solve cat.pomdp --save-policy link.json",
        "solve cat.pomdp --save-policy notes.txt",
        "train cat.pomdp --out new --save-policy new/result.npz",
        "train cat.pomdp --save-policy old/run.json",
        "train cat.pomdp --save-policy nowhere/policy.json",
        "convert tiger notes.txt",
        "estimate results.csv --csv results.csv",
        "report old --out . --format png",
    ],
)
def test_no_output_replaces_a_file_that_is_not_ours(run, tmp_path, line):
    if line.startswith("report"):
        pytest.importorskip("matplotlib")
    jaxpomdp.save(jaxpomdp.load("tiger"), tmp_path / "cat.pomdp")
    shutil.copytree(ROOT / "tests/fixtures/v1/default", tmp_path / "old")
    (tmp_path / "link.json").symlink_to("cat.pomdp")
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "results.csv").write_text("message,action,reward\na,b,1\n")

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before, (code, out, err) = files(), run(line)
    assert (code, out, err.count("\n")) == (2, "", 1) and files() == before


@pytest.mark.long
def test_a_result_that_lacks_its_reference_gets_it_when_reported(run, tmp_path):
    pytest.importorskip("matplotlib")
    arrays = dict(np.load(ROOT / "tests/fixtures/v1/default/result.npz"))
    header = json.loads(arrays["header"].tobytes()) | {"reference": None}
    np.savez(tmp_path / "result.npz", **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    code, out, _ = run("report result.npz --format png")
    assert code == 0 and out == run(f"report {ROOT}/tests/fixtures/v1/default --out report --format png")[1]


def test_a_policy_with_memory_prints_as_a_controller(run):
    out = run("solve two-state --memory 2 --effort 1")[1]
    assert "leave-one -> 1 (1.00)" in out or "leave-two -> 1 (1.00)" in out


@pytest.mark.long
def test_info_list_and_evaluate(run, tmp_path):
    assert as_json(run, "info tmaze:3")["terminal_states"] == ["10"]
    assert "gridworld" in run("list")[1]
    assert as_json(run, "evaluate tiger")["average_reward"] == pytest.approx(-91 / 3)
    (tmp_path / "rows.json").write_text("[[1, 0, 0], [1, 0, 0]]")
    assert as_json(run, "evaluate tiger --policy rows.json")["discounted_value"] == pytest.approx(-20)
    (tmp_path / "named.json").write_text(
        '{"actions": ["open-left", "open-right", "listen"], "policy": [[0, 0, 1], [0, 0, 1]]}'
    )
    assert as_json(run, "evaluate tiger --policy named.json")["average_reward"] == -1
    trained = as_json(run, "train tiger --seeds 3 --steps 2000 --out run --save-policy median.json")
    for saved in "run", "run/result.npz":
        assert as_json(run, f"evaluate tiger --policy {saved}")["average_reward"] == pytest.approx(
            trained["average_reward"]
        )
    assert as_json(run, "evaluate tiger --policy median.json")["average_reward"] == pytest.approx(
        np.median(trained["average_reward"])
    )


@pytest.mark.long
def test_solve_calls_a_policy_optimal_only_with_a_proof(run):
    fields = as_json(run, "solve corridor --effort 1")
    assert fields["policy"][0][1] == pytest.approx(2 - 2**0.5, abs=1e-5)
    assert fields["fully_observed_bound"] == pytest.approx(1 / 3) and not fields["proven"]
    assert "optimal" not in run("solve corridor --effort 1")[1]
    assert "proven optimal" in run("solve random:states=3,messages=3,noise=0 --effort 1")[1]
    assert as_json(run, "solve two-state --deterministic --effort 1")["average_reward"] == -1
    pytest.importorskip("pyscipopt")
    certified = as_json(run, "solve corridor --certify --effort 1")
    assert certified["gap_closed"] and 0 < certified["upper_bound"] - certified["average_reward"] < 3e-5


@pytest.mark.long
def test_a_toml_file_and_flags_describe_the_same_sweep(run, tmp_path):
    (tmp_path / "paper").mkdir()
    jaxpomdp.save(jaxpomdp.load("tiger"), tmp_path / "paper" / "cat.pomdp")
    text = 'models = ["cat.pomdp"]\nSeeds = 2\nsteps = 1e3\n'
    text += "[learners.default]\n[learners.online]\nstep-size = [0.1, 0.001]\n"
    (tmp_path / "paper" / "sweep.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    from_file = as_json(run, "train --config paper/sweep.toml")["runs"]
    flags = "--learner default --learner online --set online.step_size=0.1,0.001 --seeds 2 --steps 1000"
    assert [own["policy"] for own in from_file] == [
        own["policy"] for own in as_json(run, f"train tiger {flags}")["runs"]
    ]
    assert from_file[1]["grid"] == {"step_size": [0.1, 0.001]}
    assert len(as_json(run, "train --config paper/sweep.toml --learner default --seeds 3")["policy"]) == 3


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("info nowhere.pomdp", "nowhere.pomdp: no such file"),
        ("info tigre", "Did you mean 'tiger'"),
        ("info .", "directory"),
        ("info bad.pomdp", "bad.pomdp:2:"),
        ("train tiger --seeds 0", "--seeds"),
        ("train tiger --steps -5", "--steps"),
        ("train tiger --steps nan", "--steps"),
        ("train tiger --seeds 4e9", "GB"),
        ("train tiger --learner sarsaa", "Did you mean 'sarsa'"),
        ("train tiger --set flor=0.1", "Did you mean 'floor'"),
        ("train tiger --set floor=2", "floor must be from"),
        ("train tiger --set floor", "--set"),
        ("train tiger --memory 100000", "limit"),
        ("train tiger --out bad.pomdp", "is a file"),
        ("train --config bad.pomdp", "TOML"),
        ("train", "Name a model"),
        ("evaluate tiger --policy narrow.json", "shape (2, 2)"),
        ("evaluate tiger --policy heavy.json", "Row 1 of the policy sums to 2"),
        ("evaluate tiger --policy bad.pomdp", "not valid JSON"),
        ("evaluate tiger --policy nowhere.json", "nowhere.json: No such file"),
        ("solve tiger --discount 1", "discount"),
        ("report .", "no result.npz"),
        ("estimate bad.pomdp", "no header"),
    ],
)
def test_bad_input_gets_one_clear_line(run, tmp_path, line, words):
    (tmp_path / "bad.pomdp").write_text("states: 2\nactions: -1")
    (tmp_path / "narrow.json").write_text("[[1, 0], [0, 1]]")
    (tmp_path / "heavy.json").write_text("[[1, 0, 0], [0, 1, 1]]")
    code, out, err = run(line)
    assert (code, out) == (2, "") and words in err and err.count("\n") == 1


def test_a_missing_extra_gives_the_line_that_installs_it(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyscipopt", None)
    assert 'pip install ".[certify]"' in run("solve tiger --certify")[2]
