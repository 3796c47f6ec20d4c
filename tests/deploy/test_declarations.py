"""Reading the models of a cluster file."""

import asyncio

import pytest

from corral.deploy.declarations import Declaration
from corral.errors import SetupError
from corral.model.reading import read_model
from corral.runtime.child import Child
from corral.settings import ProfileSettings
from tests.support import models


def read_together(monkeypatch, *entries):
    """Return each entry's declaration or error, and how many processes were started."""
    started, start = [], Child.start
    monkeypatch.setattr(Child, "start", lambda *a, **k: started.append(a) or start(*a, **k))

    async def read():
        reads = (Declaration.read([*flags, "--", models.SMOL], {}) for flags in entries)
        return await asyncio.gather(*reads, return_exceptions=True)

    return asyncio.run(read()), len(started)


def test_entries_of_one_checkpoint_share_a_process_and_keep_their_own_settings(monkeypatch):
    entries = [[f"--name=m{number}", f"--max-context={100 + number}"] for number in range(50)]
    entries[1:3] = [["--name=x", "--stop-id=7"], ["--name=y", "--name=z", "--stop-id=7"]]
    (first, x, y, *others), processes = read_together(monkeypatch, *entries)
    assert processes == 1 and (x.names, y.names) == (["x"], ["y", "z"])
    assert first.description.profile == read_model(models.SMOL, ProfileSettings()).profile
    assert x.revision == y.revision != first.revision and 7 in y.description.profile.stop_ids
    for number, other in enumerate(others, 3):
        (entry,) = other.entries()
        assert (entry.name, entry.context_length) == (f"m{number}", 100 + number)
        assert other.description.profile is first.description.profile


@pytest.mark.full
def test_an_entry_that_cannot_be_served_fails_alone(monkeypatch):
    entries = [["--name=a"], ["--name=b", "--max-context=999999"], ["--name=c"]]
    (first, failure, last), _ = read_together(monkeypatch, *entries)
    assert (first.names, last.names) == (["a"], ["c"])
    assert isinstance(failure, SetupError) and "--max-context 999999" in str(failure)
