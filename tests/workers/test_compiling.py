"""Every kernel compiles for the GPUs that people have, without one."""

import json
import re
import sys

import pytest

from harness.processes import run
from harness.programs import ROOT
from tests.support.tiers import repeats

# A100, RTX 4090 and H100.
SHARED_MEMORY = {80: 163 * 2**10, 89: 99 * 2**10, 90: 227 * 2**10}


def launched_kernels():
    """The names of the kernels that the source launches."""
    source = "".join(path.read_text() for path in (ROOT / "workers").rglob("*.py"))
    kernels = re.findall(r"@triton\.jit.*\ndef (\w+)\(", source)
    return {name for name in kernels if re.search(rf"\b{name}\[", source)} | {"_linear_kernel"}


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("variants", ["usual", *repeats("further")])
def test_every_kernel_compiles_within_its_cards_shared_memory(variants, capability):
    program = [sys.executable, "-m", "tests.support.compiling"]
    limit = SHARED_MEMORY[capability]
    result = run(capability, limit, variants, program=program, env={"TRITON_INTERPRET": "0"})
    assert result.returncode == 0, result.stderr
    compiled = json.loads(result.stdout)
    assert compiled and [each for each in compiled if each[1] > limit] == []
    if variants == "usual":
        assert {name for name, _ in compiled} == launched_kernels()
