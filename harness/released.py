"""The released commit, installed from this repository's history."""

import sys
import sysconfig

from harness.processes import call
from harness.programs import ROOT

COMMIT = "6c0bfc4"


def install_released(folder):
    """Return the command that runs the released `corral`.

    Its environment holds the released package alone, and borrows the libraries of this one.
    """
    source, environment, uv = folder / "source", folder / "env", [sys.executable, "-m", "uv"]
    call("git", "clone", "--shared", "--no-checkout", ROOT, source)
    call("git", "checkout", COMMIT, cwd=source)
    call(*uv, "venv", "--python", sys.executable, environment)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    # Built with the borrowed setuptools, because the tests on Ray have no network.
    options = ["--no-deps", "--no-build-isolation", "--compile-bytecode"]
    call(*uv, "pip", "install", "--python", environment, *options, source)
    return [environment / "bin/python", "-P", "-m", "corral"]
