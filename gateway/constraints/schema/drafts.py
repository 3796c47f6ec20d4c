"""Respells the keywords of older drafts as draft 2020-12 has them.

Real schemas mix drafts and often name none, so a keyword's value tells its draft.
"""

from corral.gateway.constraints.schema.vocabulary import Keywords

_EXCLUSIVE = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}


def upgrade(original: Keywords) -> Keywords:
    """Return a copy of one subschema in the new spelling. Its own subschemas stay as they are."""
    # Some generators write null for each keyword that they do not use.
    schema = {key: value for key, value in original.items() if value is not None or key == "const"}
    if schema.get("type") == "any":
        del schema["type"]
    _upgrade_bounds(schema)
    _upgrade_tuple(schema)
    _upgrade_required(schema)
    return schema


def _upgrade_bounds(schema: Keywords) -> None:
    """Up to draft 4, `exclusiveMinimum` is a flag on `minimum`."""
    for bound, exclusive in _EXCLUSIVE.items():
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)


def _upgrade_tuple(schema: Keywords) -> None:
    """Up to draft 2019-09, `items` may be a list, and `additionalItems` holds for the rest."""
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema.pop("additionalItems")


def _upgrade_required(schema: Keywords) -> None:
    """In draft 3, `required` is a flag on the property."""
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    properties, required = schema.get("properties"), schema.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        flagged = [
            name
            for name, member in properties.items()
            if isinstance(member, dict) and member.get("required") is True
        ]
        if flagged:
            schema["required"] = required + flagged
