"""The gateway's end of a helper process."""

import pytest
import uvloop

from corral.runtime.helpers import Crashed, Helper


def test_a_helper_that_died_before_it_got_its_recipe_has_crashed():
    async def compile_after_death():
        helper = await Helper.start("corral.gateway.constraints.compiler", "1", patience=120)
        await helper.end()
        await helper._process.stdin.wait_closed()
        await helper.ask(b"{}", bytes)

    with pytest.raises(Crashed, match="exit code -9"):
        uvloop.run(compile_after_death())
