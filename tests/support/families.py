"""Other model families without their weights: a real template over a small vocabulary."""

import functools
import json
import re
from dataclasses import dataclass

import tokenizers
from msgspec.structs import replace
from transformers import TokenizersBackend
from transformers.utils.chat_template_utils import render_jinja_template

from corral.gateway.prompt.model import Model
from corral.protocol.profile import Profile
from corral.workers.sampling.grammar import Grammars
from tests.support import models

# As in the real checkpoints, some markers are special tokens and some are only added ones.
SPECIAL = re.compile(
    r"<\|[^<>\s|]*\|?>|<[^<>\s|]+\|>|<｜[^｜ <>]+｜>|｜DSML｜"
    r"|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>"
)
ADDED = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")
ENDS = (
    *(
        "</s>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end_of_text|>",
        "<|return|>",
        "<|call|>",
    ),
    *("<｜end▁of▁sentence｜>", "<|END_OF_TURN_TOKEN|>", "<turn|>", "<|tool_response>"),
    *("<|user|>", "<|observation|>"),
)


@dataclass(frozen=True)
class Habits:
    """What a template does with an assistant's turn, found by reading it."""

    reasons: bool = False
    reasons_only_before_calls: bool = False
    text_before_calls: bool = True
    most_calls: int = 3
    shows_tools: bool = True
    arguments_as_text: bool = False


_CALLS_ALONE = Habits(text_before_calls=False)
CALLERS = {
    "command_r7b": Habits(reasons=True, reasons_only_before_calls=True, text_before_calls=False),
    # With a third call it ends the turn after the second.
    "deepseek_r1_distill": Habits(
        text_before_calls=False, most_calls=2, shows_tools=False, arguments_as_text=True
    ),
    "deepseek_v3_2": Habits(reasons=True),
    "deepseekv3": Habits(shows_tools=False, arguments_as_text=True),
    "gemma4": Habits(reasons=True, reasons_only_before_calls=True, text_before_calls=False),
    "glm4_5": Habits(reasons=True),
    "gptoss": Habits(reasons=True, text_before_calls=False, most_calls=1),
    "granite4": Habits(),
    "kimi_k2": Habits(),
    "lfm2_5": Habits(reasons=True),
    "llama3_1": Habits(text_before_calls=False, most_calls=1),
    "ministral3": Habits(reasons=True),
    "mistral_nemo": _CALLS_ALONE,
    "nemotron3": Habits(reasons=True),
    "qwen2_5": Habits(),
    "qwen3": Habits(reasons=True),
    "qwen3_5": Habits(reasons=True),
    "qwen3_coder": Habits(),
    "qwen3_vl": Habits(),
}
KINDS = (
    *("command_r7b", "deepseek_v3_2", "deepseekv3", "gemma4", "glm4_5", "gptoss", "kimi_k2"),
    *("lfm2_5", "llama3_1", "ministral3", "mistral_nemo", "qwen3", "qwen3_5"),
)
"""One template for each kind of format."""


def _is_kept(token):
    """Whether it has no letters, or is part of a word that tests take for one token."""
    return not re.search("[a-zA-Z]", token) or token in "Yes analysis"


@functools.cache
def small_tokenizer():
    """SmolLM2's without its rarer words, so that it loads in a tenth of the time.

    Every token without letters stays, because those are the ones that straddle a format's syntax.
    """
    definition = json.loads(models.profile(models.SMOL).tokenizer)
    model = definition["model"]
    by_id = sorted(model["vocab"], key=model["vocab"].get)
    kept = by_id[:3000] + [token for token in by_id[3000:] if _is_kept(token)]
    vocab = {token: token_id for token_id, token in enumerate(kept)}
    merges = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= vocab.keys()]
    return json.dumps(definition | {"model": model | {"vocab": vocab, "merges": merges}})


class Family:
    """A template with a tokenizer that has its markers, as Corral and as transformers see it."""

    def __init__(self, source, habits=_CALLS_ALONE, **profile):
        self.source, self.habits, base = source, habits, models.profile(models.SMOL)
        extra = ["<|constrain|>"] * ("<|channel|>" in source)  # Its template never writes that.
        backend = tokenizers.Tokenizer.from_str(small_tokenizer())
        backend.add_special_tokens(sorted({"<s>", "</s>", *SPECIAL.findall(source), *extra}))
        backend.add_tokens(sorted(set(ADDED.findall(source))))
        self.ends = [end for end in ENDS if end in source or end == "</s>"]
        self.profile: Profile = replace(
            base,
            revision=f"{hash(source + repr(profile)):x}",
            tokenizer=backend.to_str(),
            chat_template=source,
            template_tokens={"bos_token": "<s>", "eos_token": "</s>"},
            stop_ids={backend.token_to_id(end): ["test"] for end in self.ends},
            **profile,
        )
        self.model = Model(self.profile)
        self.tokenizer = self.model.tokenizer
        self.reference = TokenizersBackend(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
        )

    def render(self, messages, tools, *, prompt, thinking=True):
        """What transformers makes of messages in OpenAI's shape."""
        shaped = [self._for_template(message) for message in messages]
        options = {"tools": tools, "add_generation_prompt": prompt, "enable_thinking": thinking}
        if any(message["content"] is None for message in shaped):
            # `apply_chat_template` removes a null content, which DeepSeek's templates need.
            options |= self.reference.special_tokens_map
            return render_jinja_template([shaped], chat_template=self.source, **options)[0][0]
        return self.reference.apply_chat_template(shaped, tokenize=False, **options)

    def reply(self, messages, turn, tools, *, thinking=True):
        """What a model would generate for the turn: the template's own text, up to a stop."""
        prompt = self.render(messages, tools, prompt=True, thinking=thinking)
        whole = self.render([*messages, turn], tools, prompt=False, thinking=thinking)
        if not whole.startswith(prompt):  # The prompt has reasoning's markers, and history has not.
            header, opened = re.split(r"(?=<think>|<\|START_THINKING|<\|channel>)", prompt)[-2:]
            reply = whole.partition(header)[2].removeprefix("<think>").removeprefix("</think>")
            is_open = opened.strip() == "<think>"
            whole = prompt + f"{turn.get('reasoning', '')}\n</think>\n\n" * is_open + reply
        return re.split("|".join(map(re.escape, self.ends)), whole.removeprefix(prompt))[0]

    def _for_template(self, message):
        shaped = {key: value for key, value in message.items() if value or key == "content"}
        if reasoning := shaped.pop("reasoning", None):
            shaped |= {"reasoning_content": reasoning, "thinking": reasoning}
            if "[THINK]" in self.profile.chat_template:
                parts = [{"type": "thinking", "thinking": reasoning}]
                shaped["content"] = [*parts, {"type": "text", "text": shaped["content"]}]
        if not self.habits.arguments_as_text:
            for at, call in enumerate(shaped.get("tool_calls", ())):
                function = call["function"] | {
                    "arguments": json.loads(call["function"]["arguments"])
                }
                shaped["tool_calls"] = [*shaped["tool_calls"]]
                shaped["tool_calls"][at] = call | {"function": function}
        elif shaped.get("tool_calls") and not shaped["content"]:
            shaped["content"] = None
        return shaped


@functools.cache
def family(name):
    return Family(models.template_source(name), CALLERS.get(name, _CALLS_ALONE))


@functools.cache
def grammars(name):
    """What a worker of this family builds its matchers with."""
    return Grammars(family(name).profile, len(family(name).tokenizer))
