"""Checks finished answers where their grammar is looser than their schemas."""

from collections.abc import Iterator

from corral.errors import InvalidOutput
from corral.gateway.constraints.parts import Check
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.request import ModelInput
from corral.gateway.output.delta import Delta
from corral.gateway.output.options import AnswerFormat


async def find_invalid_value(
    context: RequestContext, model_input: ModelInput, answer: Delta
) -> InvalidOutput | None:
    """Return the error for the first value in a whole answer that breaks its schema, if any."""
    if (use := model_input.format.tool_use) and use.required and not answer.calls:
        return InvalidOutput("The model's output holds no call.", param="tool_choice")
    for param, text in values_of(answer, model_input.format):
        if (criterion := model_input.checked.get(param)) is None:
            continue
        check = Check(criterion, text)
        if violation := await context.services.compilers.check(check, context.tenant):
            return InvalidOutput(f"The model's output breaks {param}: {violation}.", param=param)
    return None


def values_of(answer: Delta, form: AnswerFormat) -> Iterator[tuple[str, str]]:
    """Yield the place of each value's schema in the request, and the value as JSON."""
    if form.tool_use and answer.calls:
        params = {tool.name: param for param, tool in form.tool_use.tools.items()}
        yield from ((params[call.name], call.arguments) for call in answer.calls)
    elif form.constraint:
        yield form.constraint.param, answer.text
