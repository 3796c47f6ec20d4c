import pytest

from tests.support.lasting import as_key, gateway_on
from tests.support.tiers import repeats


@pytest.fixture(scope="module", params=["sqlite", *repeats("postgres")])
def _lasting(request, tmp_path_factory):
    url = (
        request.getfixturevalue("postgres").new_database()
        if request.param == "postgres"
        else f"sqlite:///{tmp_path_factory.mktemp('data')}/corral.db"
    )
    with gateway_on(url, api_key=["unused", "bob"], max_file_bytes=3 * 2**20) as api:
        api.bob = as_key(api, "bob")
        yield api


@pytest.fixture
def api(_lasting):
    """A gateway on each kind of database, with a second key in `api.bob`."""
    _lasting.engine.reset()
    return _lasting
