"""Each script once, at a tiny size."""

import importlib.util
import runpy
import sys

import pytest

from scripts.gpu import on_card
from tests.helpers import ROOT

pytestmark = pytest.mark.long
EXPERIMENTS = sorted({path.stem for path in (ROOT / "scripts/experiments").glob("[!_]*.py")} - {"common"})


@pytest.fixture
def script(monkeypatch, tmp_path, capsys):
    """It runs in this process, where much is compiled already, and gives what was printed."""
    monkeypatch.chdir(tmp_path)

    def run(name, line):
        monkeypatch.setattr(sys, "argv", [name, *line.split()])
        runpy.run_module(f"scripts.{name}", run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_experiment_draws_its_figure(name, script, tmp_path):
    pytest.importorskip("matplotlib")
    assert script(f"experiments.{name}", "--shrink 200 --out .")
    assert [path.read_bytes()[1:4] for path in tmp_path.glob("*.png")] == [b"PNG"]


def test_learning(script):
    pytest.importorskip("gymnax")
    printed = script("learning", "--seeds 2 --shrink 1000")
    assert printed.count("| --- |\n") == 8 and "nan" not in printed


def test_benchmark(script, tmp_path):
    against = "--against HEAD" if (ROOT / ".git").exists() else ""
    printed = script("benchmark", f"tiger --quick --seconds 0.01 --learners 128 {against}")
    assert "online / plain" in printed and ("beside HEAD" in printed) == bool(against)
    assert (tmp_path / "runs/benchmark.json").exists()


def test_paths(script):
    assert "init and advance" in script("paths", "functions --seconds 0.01")


def test_scale(script):
    assert "estimate, 10,000 rows" in script("scale", "--shrink 1000")


def test_versions(script):
    assert "lowest-direct" in script("versions", "--dry-run")


def test_gpu_check(script):
    if importlib.util.find_spec("jax_plugins"):
        assert "launches per step" in script("gpu_check", "tiger --seeds 8")
    else:
        with pytest.raises(SystemExit, match="cuda"):
            script("gpu_check", "tiger --seeds 8")


@pytest.mark.slow
def test_the_checks_for_a_card_pass_on_the_cpu():
    assert [passed for *_, passed in on_card.checks("4x3", [("wide", "default")], 100)] == [True, True]
