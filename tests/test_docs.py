"""Every `python` and `sh` block of the manual runs, page by page and in order, in a folder of its own.

A block whose first line is a comment with a file's name, such as `# tiger.pomdp`, is written to that file.
Blocks marked `bash` are not run: they install the package, need a cluster or take many minutes.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxpomdp
from jaxpomdp.cli.main import cli
from tests.helpers import ENVIRONMENT, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def runnable(page):
    return any(language in ("python", "sh") for language, _ in BLOCK.findall(page.read_text()))


@pytest.mark.long
@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, path = {"__name__": __name__}, f"{Path(sys.executable).parent}:{ENVIRONMENT['PATH']}"
    for language, text in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(text, page.name, "exec"), names)
        elif language == "sh":
            done = subprocess.run(["sh", "-ec", text], capture_output=True, text=True, env=ENVIRONMENT | {"PATH": path})
            assert done.returncode == 0, done.stderr
        elif file := re.match(r"(?:#|//) (\w+\.\w+)\n", text):
            Path(file[1]).write_text(text)


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_reference_names_everything_public():
    text = (ROOT / "docs" / "reference.md").read_text()
    flags = [flag for command in cli.commands.values() for option in command.params for flag in option.opts]
    names = [*jaxpomdp.__all__, *jaxpomdp.exact.__all__, *jaxpomdp.report.__all__, *cli.commands]
    wanted = names + [flag for flag in flags if flag.startswith("--")]
    assert [name for name in wanted if not re.search(rf"{name}\b", text)] == []
