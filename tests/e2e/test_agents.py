"""Real coding agents do a task of several turns, with a scripted engine as their model."""

import functools
import itertools
import json
import re

import pytest

from corral.gateway.output.text import Decoder
from harness.agents import Agents
from tests.support.dialogues import call, calling, user
from tests.support.families import family
from tests.support.scripted import Stack

pytestmark = [pytest.mark.slow, pytest.mark.full]

TASK = "Replace the secret word in note.txt."
PATCH = """\
*** Begin Patch
*** Update File: note.txt
@@
-marzipan
+"nougat" \\ 🦩
*** End Patch
"""
CHANGED = '"nougat" \\ 🦩\n'


class Actor:
    """A model that takes a task's steps in order, each after a thought of its own."""

    def __init__(self, stack, template, steps):
        self._kin, self._steps = family(template), steps
        self._engine = stack.add("m", self._kin.profile, context_length=65_536)
        script_for = functools.cache(lambda ids: self._script(self._text(ids)))
        self._engine.script_for = lambda ids: script_for(tuple(ids))

    @property
    def prompts(self):
        """Those that offer tools. opencode also asks for a title."""
        texts = (self._text(submit.prompt_ids) for submit in self._engine.submits)
        return [text for text in texts if "<tools>" in text]

    def assert_each_prompt_extends_the_last(self):
        assert len(self.prompts) == len(self._steps)
        for number, (earlier, later) in enumerate(itertools.pairwise(self.prompts)):
            assert later.startswith(earlier + self._reply(number))

    def _text(self, ids):
        return Decoder(self._kin.tokenizer, at_start=False).decode(list(ids))

    def _script(self, prompt):
        reply = self._reply(prompt.count("My step ") if "<tools>" in prompt else -1)
        return self._kin.tokenizer.encode(reply)

    def _reply(self, number):
        turn = {"role": "assistant", "content": self._steps[number]}
        if isinstance(self._steps[number], tuple):
            name, arguments = self._steps[number]
            turn = calling(call("c", name, json.dumps(arguments, ensure_ascii=False)), content="")
        return self._kin.reply([user(TASK)], turn | {"reasoning": f"My step {number}."}, None)


@pytest.fixture
def agents(stack, tmp_path):
    agents = Agents(stack, tmp_path)
    (agents.project / "note.txt").write_text("marzipan\n")
    return agents


def codex_answer(events):
    assert events[-1]["type"] == "turn.completed"
    return events[-2]["item"]["text"]


def test_codex_with_its_own_defaults_runs_commands_and_changes_a_file(stack, agents):
    steps = [
        ("exec_command", {"cmd": "cat note.txt"}),
        ("goals__get_goal", {}),
        ("exec_command", {"cmd": "echo nougat > note.txt"}),
        "It is replaced.",
    ]
    model = Actor(stack, "qwen3", steps)
    events = agents.codex("--sandbox=workspace-write", TASK, with_catalog=False)
    assert codex_answer(events) == "It is replaced."
    assert (agents.project / "note.txt").read_text() == "nougat\n"
    assert ["marzipan" in prompt for prompt in model.prompts] == [False, True, True, True]
    assert '"goal":null' in model.prompts[2]
    model.assert_each_prompt_extends_the_last()


def test_codex_reads_the_catalog_and_applies_a_patch_in_its_grammar(stack, agents):
    steps = [("exec_command", {"cmd": "cat note.txt"}), ("apply_patch", {"input": PATCH}), "Done."]
    model = Actor(stack, "qwen3_5", steps)
    assert codex_answer(agents.codex("--sandbox=workspace-write", TASK)) == "Done."
    assert (agents.project / "note.txt").read_text() == CHANGED
    assert "marzipan" in model.prompts[1]
    model.assert_each_prompt_extends_the_last()


def test_codex_finishes_its_task_through_a_provider_of_chat_completions(stack, agents):
    steps = [("exec_command", {"cmd": "cat note.txt"}), ("apply_patch", {"input": PATCH}), "Done."]
    with Stack() as provider:
        model = Actor(provider, "qwen3", steps)
        stack.apply(hosted={"far": {"provider": {"url": f"{provider.url}/v1", "model": "m"}}})
        stack.model = "far"
        assert codex_answer(agents.codex("--sandbox=workspace-write", TASK)) == "Done."
        routes = re.findall(r'requests_total{route="(/v1/.*?)"', provider.http.get("/metrics").text)
    assert (agents.project / "note.txt").read_text() == CHANGED
    assert "marzipan" in model.prompts[1] and routes == ["/v1/chat/completions"]


def test_codex_goes_on_after_a_broken_call(stack, agents):
    broken = '<tool_call>\n{"name": "exec_command", "arguments": {"cmd": "ls", ?}}\n</tool_call>'
    model = Actor(stack, "qwen3", [broken, "Sorry."])
    assert codex_answer(agents.codex(TASK, with_catalog=False)) == "Sorry."
    assert "failed to parse function arguments" in model.prompts[1]


def test_opencode_runs_a_command_and_changes_a_file(stack, agents):
    path = str(agents.project / "note.txt")
    steps = [
        ("bash", {"command": "cat note.txt"}),
        ("edit", {"filePath": path, "oldString": "marzipan\n", "newString": CHANGED}),
        "Done.",
    ]
    model = Actor(stack, "qwen3_5", steps)
    events = agents.opencode(TASK)
    assert [event["part"]["text"] for event in events if event["type"] == "text"] == ["Done."]
    assert (agents.project / "note.txt").read_text() == CHANGED
    assert "marzipan" in model.prompts[1]
    model.assert_each_prompt_extends_the_last()
