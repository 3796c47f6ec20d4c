"""The fields that choose one of an embedder's prompts, for embedding and for counting alike."""

from typing import Literal

from pydantic import Field

from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.context import RequestContext
from corral.gateway.http.bodies import Body
from corral.gateway.prompt.model import Model
from corral.model.encoder import Purpose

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
