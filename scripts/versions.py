"""Run the quick tests with the lowest, and with the highest, versions that pyproject.toml allows.

    python -m scripts.versions [lowest] [highest]

It needs uv, from the `lint` extra. The lowest run on the oldest Python that is installed and supported, and the
highest on the newest, since new releases of JAX drop old Pythons.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESOLUTIONS = {"lowest": "lowest-direct", "highest": "highest"}
SHOWN = ("jax", "numpy", "scipy", "optax")


def interpreters() -> list[str]:
    """Those of the supported Pythons that run here, oldest first."""
    classifiers = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["classifiers"]
    found = []
    for name in (f"python{line.split()[-1]}" for line in classifiers if "Python ::" in line):
        paths = [shutil.which(name)]
        if shutil.which("pyenv"):  # Its stand-ins on the path run only the version that is selected.
            paths += subprocess.run(["pyenv", "whence", "--path", name], capture_output=True, text=True).stdout.split()
        found += [path for path in paths if path and not subprocess.run([path, "-V"], capture_output=True).returncode]
    return found or [sys.executable]


def check(end: str, dry_run: bool) -> None:
    uv, interpreter = [sys.executable, "-m", "uv", "-q"], interpreters()[0 if end == "lowest" else -1]
    with tempfile.TemporaryDirectory() as folder:
        python = os.path.join(folder, "bin", "python")
        versions = f"import importlib.metadata as m; print({end!r}, *(n + ' ' + m.version(n) for n in {SHOWN}))"
        for line in (
            [*uv, "venv", "--python", interpreter, folder],
            [*uv, "pip", "install", "--python", python, "--resolution", RESOLUTIONS[end], "-e", ".[test]"],
            # An extra may hold JAX back, as gymnax does. Users without it get the newest.
            *([[*uv, "pip", "install", "--python", python, "--upgrade", "-e", "."]] if end == "highest" else []),
            [python, "-c", versions],
            [python, "-m", "pytest", "-q", "-n", "2", "-m", "quick"],
        ):
            if dry_run:
                print(*line)
            else:
                subprocess.run(line, cwd=ROOT, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ends", nargs="*", help="lowest or highest; both if neither is named")
    parser.add_argument("--dry-run", action="store_true", help="only print the commands")
    options = parser.parse_args()
    if unknown := set(options.ends) - set(RESOLUTIONS):
        parser.error(f"there is no end {unknown.pop()!r}")
    for end in options.ends or RESOLUTIONS:
        check(end, options.dry_run)


if __name__ == "__main__":
    main()
