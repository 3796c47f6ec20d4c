"""Makes the request for each record, in the form that the model takes."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from corral.cli.batch.template import PromptTemplate, field_text
from corral.errors import SetupError, quote
from corral.records import Record, RecordError

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"


@dataclass(frozen=True)
class ServedModel:
    """A gateway's model, with the endpoint that runs it."""

    name: str
    revision: str
    endpoint: str

    @classmethod
    def choose(cls, models: list[dict[str, Any]], name: str | None) -> Self:
        """Return the model of this name in `/status`, or else the first own one that generates."""
        # Whether it has a worker now does not count: the next run must choose the same model.
        by_default = sorted(models, key=lambda model: model["kind"] != "generation")
        if name is None:
            by_default = [model for model in by_default if not model.get("external")]
        model = next((model for model in by_default if name in (None, model["id"])), None)
        if model is None:
            known = ", ".join(model["id"] for model in models)
            lacking = "of its own" if name is None else quote(name)
            raise SetupError(
                f"The gateway has no model {lacking}. Pass --model with one of: {known}."
                if models
                else "The gateway has no model yet. `corral status` shows its workers."
            )
        revision = model["system_fingerprint"]
        if model["kind"] == "embedding":
            return cls(model["id"], revision, EMBEDDINGS)
        if model["kind"] == "generation":
            return cls(model["id"], revision, CHAT if model["chat"] else COMPLETIONS)
        raise SetupError(
            model["error"]
            or f"{model['id']} is a {model['kind']} model. "
            "Pass --model with one that generates or embeds text."
        )


@dataclass(frozen=True)
class RequestBuilder:
    """Makes the requests of one run from its flags."""

    model: ServedModel
    template: PromptTemplate | None
    system: str | None
    schema: dict[str, Any] | None
    max_tokens: int | None
    temperature: float | None

    def __post_init__(self) -> None:
        for name in ("system", "schema", "max_tokens", "temperature"):
            if self.model.endpoint == EMBEDDINGS and getattr(self, name) is not None:
                raise SetupError(
                    f"{self.model.name} is an embedding model, which has no use for "
                    f"--{name.replace('_', '-')}. Leave that out, or pass another --model."
                )

    def has_prompt(self, record: Record) -> bool:
        """Return whether a record has anything for the model. A row of totals, say, has not."""
        if self.template:
            return any(field_text(record, name).strip() for name in self.template.columns)
        return not record.is_blank and (record.text is None or bool(record.text.strip()))

    def lines(self, records: list[Record]) -> list[bytes]:
        """Return each record's line of a batch's file. Its `custom_id` is the record's index."""
        return [self._line(index, record) for index, record in enumerate(records)]

    def digest(self, lines: list[bytes]) -> str:
        """Return what identifies a run: its requests, and the revision that answers them."""
        digest = hashlib.sha256(self.model.revision.encode())
        for line in lines:
            digest.update(line)
        return digest.hexdigest()

    def notes(self, records: list[Record]) -> Iterator[str]:
        """Yield what the user should know about the parts of the records that are not sent."""
        if unsent := dict.fromkeys(name for record in records for name in record.uncounted):
            yield f"not sent to the model: {', '.join(unsent)}"
        if skipped := [record for record in records if not self.has_prompt(record)]:
            yield (
                f"{len(skipped)} of {len(records)} records have nothing to send, and are skipped. "
                f"The first is on line {skipped[0].line}."
            )
        records = list(filter(self.has_prompt, records))
        for name in self.template.columns if self.template else ():
            if empty := [record for record in records if not field_text(record, name)]:
                yield (
                    f"{{{name}}} is empty or missing in {len(empty)} of {len(records)} records. "
                    f"The first is on line {empty[0].line}."
                )
        answered = sum(
            bool(record.messages and _is_answer(record.messages[-1])) for record in records
        )
        if answered and self.model.endpoint != EMBEDDINGS:
            yield f"{answered} of {len(records)} records end with an answer, which is not sent."

    def _line(self, index: int, record: Record) -> bytes:
        line = {"custom_id": str(index), "method": "POST", "url": self.model.endpoint}
        try:
            text = json.dumps(line | {"body": self._body(record)}, ensure_ascii=False)
            return text.encode() + b"\n"
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            raise RecordError.at(
                record.line, f"the request holds {half}, which is half a character. Remove it."
            ) from error

    def _body(self, record: Record) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.model.name}
        if self.model.endpoint == CHAT:
            body |= {"messages": self._messages(record), "tools": record.tools}
        elif record.messages and record.text is None:
            raise RecordError.at(
                record.line,
                f"this is a chat, and {self.model.name} takes only text. "
                "Pass --prompt, or a --model that has a chat template.",
            )
        elif self.model.endpoint == COMPLETIONS:
            body["prompt"] = "\n\n".join(message["content"] for message in self._messages(record))
        else:
            body["input"] = self._text(record)
        if self.schema is not None:
            json_schema = {"name": "answer", "schema": self.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        body |= {"max_tokens": self.max_tokens, "temperature": self.temperature}
        return {key: value for key, value in body.items() if value is not None}

    def _text(self, record: Record) -> str | None:
        return self.template.fill(record) if self.template else record.text

    def _messages(self, record: Record) -> list[Any]:
        messages = list(record.messages or [{"role": "user", "content": self._text(record)}])
        while messages and _is_answer(messages[-1]):
            messages.pop()
        if not messages:
            raise RecordError.at(record.line, "the chat has an answer, but nothing to ask.")
        opening = [{"role": "system", "content": self.system}] if self.system else []
        return opening + messages


def _is_answer(message: dict[str, Any]) -> bool:
    return bool(message.get("role") == "assistant")
