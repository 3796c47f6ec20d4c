"""Joins `if`s that each test the same property for other values into one choice.

Taken one by one, such rules would multiply, though at most one of them ever applies.
"""

from corral.gateway.constraints.schema.vocabulary import (
    Keywords,
    Node,
    allowed_kinds,
    listed_values,
)


def merge_cases(schema: Keywords) -> Keywords:
    """Return an equal schema, with the cases in its `allOf` as one `anyOf` for each property."""
    if "allOf" not in schema or allowed_kinds(schema) != {"object"}:
        return schema
    others: list[Node] = []
    cases: dict[str, list[Keywords]] = {}
    for member in schema["allOf"]:
        if isinstance(member, dict) and (name := _tested_property(member)) is not None:
            cases.setdefault(name, []).append(member)
        else:
            others.append(member)
    for name, rules in cases.items():
        if len(rules) > 1:
            others.append(_choice(name, rules, may_lack=name not in schema.get("required", ())))
        else:
            others += rules
    return schema | {"allOf": others}


def _tested_property(rule: Keywords) -> str | None:
    """Return the property that a rule's `if` compares with some strings, if that is all it does."""
    condition = rule.get("if")
    if rule.keys() != {"if", "then"} or not isinstance(condition, dict):
        return None
    tests: dict[str, Node] = condition.get("properties", {})
    if len(tests) != 1:
        return None
    ((name, test),) = tests.items()
    allowed = {"type": "object", "properties": tests, "required": [name]}
    is_plain = all(allowed.get(keyword) == value for keyword, value in condition.items())
    return name if is_plain and _lists_strings(test) else None


def _lists_strings(test: Node) -> bool:
    if isinstance(test, bool) or test.keys() - {"type"} not in ({"const"}, {"enum"}):
        return False
    values = listed_values(test) or ()
    return test.get("type", "string") == "string" and all(isinstance(each, str) for each in values)


def _choice(name: str, rules: list[Keywords], *, may_lack: bool) -> Keywords:
    consequences: dict[str, list[Node]] = {}
    for rule in rules:
        for value in listed_values(rule["if"]["properties"][name]) or ():
            consequences.setdefault(value, []).append(rule["then"])

    def having(test: Keywords, thens: list[Node]) -> Keywords:
        return {"properties": {name: test}, "required": [name], "allOf": thens}

    # An `if` that does not require its property holds where the property is absent.
    if_absent = [rule["then"] for rule in rules if "required" not in rule["if"]]
    return {
        "anyOf": [
            *(having({"const": value}, thens) for value, thens in consequences.items()),
            having({"not": {"enum": [*consequences]}}, []),
            may_lack and {"properties": {name: False}, "allOf": if_absent},
        ]
    }
