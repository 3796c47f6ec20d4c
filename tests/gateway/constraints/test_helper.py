"""The gateway's end of a compiler process."""

import pytest
import uvloop

from corral.gateway.constraints.helper import Crashed, Helper


def test_a_helper_that_died_before_it_got_its_recipe_has_crashed():
    async def compile_after_death():
        helper = await Helper.start(cpu_seconds=1)
        await helper.end()
        await helper._process.stdin.wait_closed()
        await helper.ask(b"{}")

    with pytest.raises(Crashed, match="exit code -9"):
        uvloop.run(compile_after_death())
