"""Decides in which format a model's replies are read, and so how its tools are offered."""

import functools
import json
import re
from dataclasses import dataclass, replace

from corral.gateway.prompt.probing import Traits, render_sample
from corral.gateway.prompt.rendering import Renderer
from corral.model.replies.builtin import HERMES, TOOL_FORMATS, name_of
from corral.model.replies.declared import with_declared
from corral.model.replies.formats import KEY, CallFormat, Parameters
from corral.model.replies.learn_text import answer_of
from corral.model.replies.learning import learn
from corral.model.replies.parser import Syntax
from corral.model.replies.samples import Samples, SampleTurn
from corral.protocol.profile import Profile

_EXAMPLE = ("function_name", {"a_parameter": "its value"})
_ASKS_FOR_HERMES = re.compile(r'<tool_call>\s*\{"name"')


@dataclass(frozen=True, kw_only=True)
class Replies:
    """How a model with one template replies."""

    syntax: Syntax
    origin: str
    """Where the format of calls comes from, in words."""
    uses_generic_prompt: bool
    """The template knows no tools, or would ask for calls in a format that cannot be read."""
    is_templates_own: bool
    """Whether the format that is read is the one in which the template writes calls."""
    example: str
    """A reply that makes a call."""

    @property
    def summary(self) -> str:
        """How tools are offered and calls are read, in a few words."""
        prompt = "the generic prompt" if self.uses_generic_prompt else "the template"
        return f"{name_of(self.syntax.form.calls[0]) or 'its own'} format, offered by {prompt}"

    @property
    def calls_in_text(self) -> CallFormat:
        """The format for calls that stand in a message's text, where no token may be special."""
        form, symbols = self.syntax.form.calls[0], self.syntax.symbols
        is_plain = form.parameters is None and symbols.encode(form.opener) == form.opener
        return form if is_plain else HERMES


def find_replies(source: str, renderer: Renderer, traits: Traits, profile: Profile) -> Replies:
    """Return the format of the template with this source, or the one that the profile names."""
    tokenizer = renderer.tokenizer
    stops = [*map(tokenizer.piece, profile.stop_ids), *profile.stop_strings]
    markers = [
        stop for stop in stops if stop in tokenizer.marker_ids or stop in profile.stop_strings
    ]
    samples = Samples(functools.partial(render_sample, renderer, traits), markers)
    learnt = learn(samples, source, tokenizer)
    form = with_declared(learnt.form, profile.response_template or {}, samples)
    is_own, is_asked_for = False, True
    if profile.tool_format:
        calls, origin = TOOL_FORMATS[profile.tool_format], "set by --tool-format"
    elif form.calls != learnt.form.calls:
        calls, origin = form.calls, "declared in the checkpoint's response_template"
    elif form.calls and traits.writes_calls:
        calls, origin, is_own = form.calls, "learnt from the template", True
    elif _ASKS_FOR_HERMES.search(traits.tool_prompt or ""):
        calls, origin = (HERMES,), "asked for by the template's prompt"
    else:
        reason = learnt.why_no_calls or "it does not write a call's result"
        calls, origin = (HERMES,), f"none could be learnt from the template: {reason}"
        is_asked_for = False
    if is_own:
        example = answer_of(samples, SampleTurn(calls=(_EXAMPLE,)), form.reasoning).strip()
    else:
        example = calls[0].spell([(_EXAMPLE[0], _arguments_text(calls[0].parameters))])
    return Replies(
        syntax=Syntax(replace(form, calls=calls), tokenizer, profile.stop_ids),
        origin=origin,
        uses_generic_prompt=not (is_asked_for and traits.tool_prompt),
        is_templates_own=is_own,
        example=example,
    )


def _arguments_text(parameters: Parameters | None) -> str:
    """Return the example's arguments as a format writes them."""
    if parameters is None:
        return json.dumps(_EXAMPLE[1])
    ((key, value),) = _EXAMPLE[1].items()
    markers = parameters.string or parameters.others[0]
    spelt = value if parameters.string else json.dumps(value)
    return parameters.key.replace(KEY, key) + markers.opener + spelt + markers.closer
