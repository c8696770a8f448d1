"""Prints the path of this machine's newest Python of at least 3.12, for `make test-newest`.

    python tests/newest_python.py FOLDER

It looks on PATH and among pyenv's versions. If there is none, it installs one into FOLDER from
conda-forge, with micromamba, mamba or conda.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

OLDEST = (3, 12)
# JAX and the test dependencies have wheels for final releases of CPython's usual build.
PROBE = """
import ensurepip, sys, sysconfig, venv
assert sys.implementation.name == "cpython" and sys.version_info.releaselevel == "final"
assert not sysconfig.get_config_var("Py_GIL_DISABLED")
print(*sys.version_info[:3])
"""


def output(*command):
    """What a command prints, or nothing if it is missing or fails."""
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def newest(folder):
    places = [Path(place) for place in os.get_exec_path()] + [folder / "bin"]
    # A pyenv shim runs only if its version is selected, so look in the versions' own folders.
    if root := output("pyenv", "root"):
        places += Path(root).glob("versions/*/bin")
    pythons = {
        python.resolve()
        for place in places
        for python in place.glob("python3*")
        if re.fullmatch(r"python3(\.\d+)?", python.name)
    }
    found = [(tuple(map(int, output(python, "-c", PROBE).split())), python) for python in pythons]
    version, python = max(found, default=((), None))
    return python if version >= OLDEST else None


def main(folder):
    oldest = "{}.{}".format(*OLDEST)
    python = newest(folder)
    for installer in filter(shutil.which, ["micromamba", "mamba", "conda"]):
        if python:
            break
        print(f"Installing Python {oldest} or later with {installer}.", file=sys.stderr)
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        packages = [f"python>={oldest}", "python-gil"]
        subprocess.run(
            [installer, "create", *options, "--prefix", folder, *packages], stdout=sys.stderr
        )
        python = newest(folder)
    if not python:
        sys.exit(
            f"The newest JAX was not tested: no Python {oldest} or later with venv is on PATH or "
            "in pyenv, and micromamba, mamba and conda are missing or could not install one. "
            "Install one, or name it with `make test-newest NEWEST_PYTHON=...`."
        )
    print(python)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
