"""Messages and tools in OpenAI's shape."""

import json

from corral.model.replies.builtin import TOOL_FORMATS


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def call(call_id, name, arguments="{}"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, **fields):
    return {"role": "assistant", "tool_calls": list(calls), **fields}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def tool(name, parameters, description="Does it.", **fields):
    function = {"name": name, "description": description, "parameters": parameters, **fields}
    return {"type": "function", "function": function}


def spell(form, *calls, **options):
    """Calls, each a name and its arguments, in the format that --tool-format names so."""
    return TOOL_FORMATS[form][0].spell(
        [(name, json.dumps(given, **options)) for name, given in calls]
    )


def object_of(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


TOOL = tool("set_lamp", object_of(on={"type": "boolean"}), "Switches the lamp.")
HISTORY = [
    user("Lamp on, please."),
    calling(call("call_1", "set_lamp", '{"on":true}')),
    result("call_1", "done"),
]
LAMP_CALL = '<tool_call>\n{"name": "set_lamp", "arguments": {"on": true}}\n</tool_call>'
RESPONSES_TOOL = {"type": "function", **TOOL["function"]}
ANTHROPIC_TOOL = {
    "name": "set_lamp",
    "description": "Switches the lamp.",
    "input_schema": TOOL["function"]["parameters"],
}
