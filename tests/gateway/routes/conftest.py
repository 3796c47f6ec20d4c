import pytest

from tests.support import models
from tests.support.people import team_gateway
from tests.support.providers import KEY, MockProvider

KEYS = [
    {"name": "all"},
    {"name": "both", "models": ["*", "hosted", "vectors"]},
    {"name": "of-prod", "models": ["prod"]},
]


@pytest.fixture(scope="package")
def _routed():
    """`smol` and `v2` have one tokenizer, and `short` has another and a context of 64."""
    with (
        pytest.MonkeyPatch.context() as patch,
        MockProvider() as mock,
        team_gateway(*KEYS, keep_alive_seconds=0.3) as api,
    ):
        patch.setenv("PROVIDER_KEY", KEY)
        api.mock = mock
        api.engines = {"smol": api.engine}
        api.engines["v2"] = api.add("v2", models.profile(models.SMOL))
        api.engines["short"] = api.add("short", models.profile(models.GRANITE), context_length=64)
        yield api


@pytest.fixture
def routed(_routed):
    """Its `route` applies routes beside the provider's models `hosted` and `vectors`."""
    api = _routed
    api.mock.reset()
    for engine in api.engines.values():
        engine.reset()

    def route(teams=None, hosted=None, **routes):
        entries = {"hosted": api.mock.entry(), "vectors": api.mock.entry("text-embedding-3")}
        prices = {"hosted": {"input": 1000, "cached": 100, "output": 2000}}
        api.apply(routes=routes, hosted=entries | (hosted or {}), prices=prices, teams=teams or {})

    api.route = route
    route()
    return api
