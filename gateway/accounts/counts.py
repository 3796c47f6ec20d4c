"""What the stores of quotas' counts have in common."""

from typing import NamedTuple

from corral.gateway.storage.tables import count_name
from corral.quotas import Unit

RESERVATION_SECONDS = 15
"""After this, a gateway that died and its reservations stop counting."""


class Count(NamedTuple):
    """What an allowance spends of a unit, in windows that begin with their first use."""

    owner: str
    unit: Unit
    seconds: int

    @property
    def name(self) -> str:
        return count_name(*self)


class Spent(NamedTuple):
    """What was counted in the window that ends at `expires`."""

    amount: int
    expires: float
