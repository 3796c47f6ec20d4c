"""Corral installed as a user would install it, outside the checkout."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from harness.processes import call
from harness.programs import ROOT


def copy_of_project(folder):
    """A git repository of the working tree, so that uncommitted work is tested too."""
    listed = call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.splitlines():
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    call("git", "init", cwd=folder)
    call("git", "add", ".", cwd=folder)
    call("git", "-c", "user.name=Corral", "-c", "user.email=", "commit", "-m", "Copy", cwd=folder)
    return folder


def install(environment, requirement):
    """Return the `corral` program, installed anew in an environment that is made if need be."""
    uv = [sys.executable, "-m", "uv"]
    wheels = [f"--find-links={folder}" for folder in os.environ.get("PIP_FIND_LINKS", "").split()]
    call(*uv, "venv", "--allow-existing", "--python", sys.executable, environment)
    call(
        *uv,
        "pip",
        "install",
        "--python",
        environment,
        "--reinstall-package=corral",
        *wheels,
        "--constraint",
        ROOT / "constraints.txt",
        requirement,
    )
    _share_bytecode(next(environment.glob("lib/*/site-packages")))
    return [environment / "bin/corral"]


def _share_bytecode(packages):
    """Offer this environment's bytecode. Python takes it only where the source is the same."""
    ours = Path(sysconfig.get_path("purelib"))
    for package in packages.iterdir():
        for cache in (ours / package.name).rglob("__pycache__"):
            copy = packages / cache.relative_to(ours)
            if copy.parent.is_dir() and not copy.exists():
                # Other processes write there meanwhile, through files with other endings.
                shutil.copytree(cache, copy, ignore=shutil.ignore_patterns("*.pyc.*"))
