"""Has a request's constraints compiled, which completes the model's input."""

from corral.gateway.constraints.parts import Recipe
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.request import ModelInput
from corral.gateway.output.options import AnswerFormat
from corral.gateway.prompt.encoding import Prompt


async def model_input(
    context: RequestContext, prompts: list[Prompt], form: AnswerFormat, recipe: Recipe | None
) -> ModelInput:
    """Return the input whose answers are held to the recipe, if there is one."""
    if recipe is None:
        return ModelInput(prompts, form, grammar=None)
    await context.bill.check(context.key)
    compiled = await context.services.compilers.compile(recipe, context.tenant)
    context.ignore(compiled.ignored)
    checked = {criterion.param: criterion for criterion in compiled.checked}
    return ModelInput(prompts, form, compiled.grammar, checked)
