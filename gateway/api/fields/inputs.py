"""Input that is no conversation: texts or token ids, an embedder's prompt, and truncation."""

import itertools
from collections import deque
from typing import Annotated, Literal, cast

from pydantic import Field

from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.context import RequestContext
from corral.gateway.http.bodies import Body, Int, invalid_field
from corral.gateway.prompt.model import Model, Parts
from corral.model.encoder import Frame, Purpose
from corral.protocol.profile import Side
from corral.settings import Limits

Inputs = str | list[str] | list[int] | list[list[int]]

InputType = Literal[
    "search_query",
    "search_document",
    "classification",
    "clustering",
    "query",
    "document",
    "passage",
]

_TASKS = {
    "search_query": "query",
    "query": "query",
    "search_document": "document",
    "document": "document",
    "passage": "document",
}


def each_input(inputs: Inputs, param: str, limits: Limits) -> list[str | list[int]]:
    """Return the inputs as a list in which each item is one text or one list of token ids."""
    if inputs == []:
        raise invalid_field(param, "is an empty list; it needs text or token ids.")
    if isinstance(inputs, str):
        return [inputs]
    if isinstance(inputs[0], int):
        return [inputs]
    limits.check("max_inputs", param, len(inputs), "items")
    return cast(list[str | list[int]], inputs)


class PurposeFields(Body):
    prompt_name: str | None = Field(None, description="One of the prompts saved with the model.")
    input_type: InputType | None = Field(None, description="Cohere's way to choose a prompt.")

    def purpose(self, model: Model, context: RequestContext) -> Purpose | None:
        """Return what the inputs are for, or None if the model generates text."""
        if model.kind == "generation":
            context.ignore(name for name in ("prompt_name", "input_type") if getattr(self, name))
            return None
        name, task = self.prompt_name, _TASKS.get(self.input_type or "")
        if self.input_type and name is None:
            by_lowercase = {each.lower(): each for each in model.encoder.settings.prompts}
            name = by_lowercase.get(self.input_type)
        if self.input_type and not task and (name is None or self.prompt_name is not None):
            context.ignore(["input_type"])
        return model.encoder.purpose(name, task)


def longest_input(pool: Pool, purpose: Purpose | None) -> int:
    """Return the most tokens of an input. An embedder may take fewer for a query or a document."""
    own = pool.model.encoder.settings.task_lengths.get(purpose.task or "") if purpose else None
    return min(own or pool.context_length, pool.context_length)


class Truncation(Body):
    truncate_prompt_tokens: Annotated[Int, Field(ge=-1)] | None = Field(
        None, description="Cut each input to this many tokens, or with -1 to the context."
    )
    truncation_side: Side | None = Field(
        None, description="The side of a text that a cut drops, in place of the model's own."
    )

    def side(self, model: Model) -> Side:
        return self.truncation_side or model.encoder.settings.truncation_side

    def room(self, longest: int, special_tokens: int) -> int | None:
        """Return how many tokens of text an input keeps, or None if no cut was asked for."""
        if (asked := self.truncate_prompt_tokens) is None:
            return None
        most = longest if asked == -1 else min(asked, longest)
        if most <= special_tokens:
            raise invalid_field(
                "truncate_prompt_tokens",
                f"is {asked}, which leaves no text; it must be -1 or more "
                f"than {special_tokens}, the special tokens of each input.",
            )
        return most - special_tokens


def read_ids(parts: Parts, count: int, side: Side) -> list[int]:
    """Return the `count` ids that a cut on this side leaves of a text, without holding them all."""
    ids = itertools.chain.from_iterable(parts)
    if side == "left":
        return list(deque(ids, maxlen=count))
    return list(itertools.islice(ids, count))


def cut_text(ids: list[int], count: int, side: Side) -> list[int]:
    """Return the `count` ids that a cut on this side leaves of a text's."""
    return ids[max(len(ids) - count, 0) :] if side == "left" else ids[:count]


def cut_input(parts: Parts, most: int, kept: Frame, side: Side) -> list[int]:
    """Return a whole input's ids. If there are too many, cut what lies within `kept`."""
    ids = read_ids(parts, most + 1, side)
    if len(ids) <= most:
        return ids
    if side == "left":
        ids = kept.before + ids[1 + len(kept.before) :]
    return ids[: most - len(kept.after)] + kept.after
