"""The field with which a caller asks an embedder or a reranker to cut long inputs."""

import itertools
from typing import Annotated, ClassVar

from pydantic import Field

from corral.errors import InvalidRequest
from corral.gateway.http.bodies import Body, Int, Refused
from corral.gateway.prompt.model import Parts


class Truncation(Body):
    refused: ClassVar[Refused] = {"truncation_side": ("right",)}

    truncate_prompt_tokens: Annotated[Int, Field(ge=-1)] | None = Field(
        None, description="Cut each input to this many tokens, or with -1 to the context."
    )

    def room(self, longest: int, special_tokens: int) -> int | None:
        """Return how many tokens of text an input keeps, or None if no cut was asked for."""
        if (asked := self.truncate_prompt_tokens) is None:
            return None
        most = longest if asked == -1 else min(asked, longest)
        if most <= special_tokens:
            raise InvalidRequest(
                f"truncate_prompt_tokens is {asked}, which leaves no text; it must be -1 or more "
                f"than {special_tokens}, the special tokens of each input.",
                param="truncate_prompt_tokens",
            )
        return most - special_tokens


def first_ids(parts: Parts, count: int) -> list[int]:
    """Return the first ids of a text, without tokenizing all of it."""
    return list(itertools.islice(itertools.chain.from_iterable(parts), count))


def cut_ids(parts: Parts, most: int, ending: list[int]) -> list[int]:
    """Return a whole input's ids. If there are too many, cut its text and keep its ending."""
    ids = first_ids(parts, most + 1)
    return ids if len(ids) <= most else ids[: most - len(ending)] + ending
