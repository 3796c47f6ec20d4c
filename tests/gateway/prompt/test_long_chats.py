"""Each prompt of an agent's long run starts with the last one, so that the cache is reused."""

import itertools
import re

import pytest

from corral.gateway.api.native.counting import Chat
from corral.settings import Limits
from tests.support import models
from tests.support.dialogues import TOOL, assistant, call, calling, result, system, user
from tests.support.families import CALLERS, family

NAMES = [*CALLERS, "gemma", "gemma3", "llama2_community", "llama3", "phi3", "phi3_5", "smollm2"]
OPENING = [system("W0"), {"role": "developer", "content": "W1"}, user("W2"), user("W3")]


def step(number, role):
    """One or two calls, with or without text, and now and then an instruction after them."""
    count = 2 if number % 4 == 0 else 1
    calls = [call(f"call{number:03}{n:02}", "set_lamp", '{"on": true}') for n in range(count)]
    text = f"W{number}1" if number % 7 == 0 else ""
    turn = calling(*calls, content=text, reasoning_content=f"Thought {number}.")
    results = [result(each["id"], f"W{number}{n + 2}") for n, each in enumerate(calls)]
    return [turn, *results] + [{"role": role, "content": f"W{number}4"}] * (number % 5 == 0)


def prompt(name, messages):
    chat = Chat.model_validate({"messages": messages, "tools": [TOOL]})
    return family(name).model.chat_text(chat.conversation(chat.messages), Limits())


def assert_extends(later, earlier):
    """All that was said is where it was. What closes the last message may differ."""
    *_, last_word = re.finditer(r"W\d+", earlier)
    assert later.startswith(earlier[: last_word.end()])


@pytest.mark.parametrize("role", ["system", "developer"])
# Nemo's template writes the tools before the last user turn, wherever that is.
@pytest.mark.parametrize("name", [name for name in NAMES if name != "mistral_nemo"])
def test_twenty_turns_with_instructions_between_them(name, role):
    chats = itertools.accumulate((step(n, role) for n in range(1, 21)), initial=OPENING)
    *_, (last_chat, last_prompt) = turns = [(chat, prompt(name, chat)) for chat in chats]
    for (_, earlier), (_, later) in itertools.pairwise(turns):
        assert_extends(later, earlier)
    assert sorted(re.findall(r"W\d+", last_prompt)) == sorted(re.findall(r"W\d+", str(last_chat)))


@pytest.mark.parametrize("name", [name for name in NAMES if name != "mistral_nemo"])
def test_an_instruction_before_a_new_question_leaves_the_earlier_turns_alone(name):
    earlier = [*OPENING, assistant("W4"), user("W5")]
    later = prompt(name, [*earlier, assistant("W6"), system("W7"), user("W8")])
    assert_extends(later, prompt(name, earlier))
    assert re.findall(r"W\d+", later) == [f"W{n}" for n in range(9)]


def test_an_instruction_between_calls_and_their_results_is_no_new_question():
    turn, first, second = step(4, "system")
    early = prompt("qwen3_5", [*OPENING, turn, system("W9"), second, first])
    assert early == prompt("qwen3_5", [*OPENING, turn, first, system("W9"), second])
    assert "Thought 4." in early


def test_the_list_has_every_template():
    assert sorted(NAMES) == sorted(p.stem for p in models.test_data("templates").glob("*.jinja"))
