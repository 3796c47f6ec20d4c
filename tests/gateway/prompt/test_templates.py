"""Other people's chat templates, and our own, on ordinary OpenAI messages."""

import functools
import json
import re
from importlib.resources import files

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from tokenizers import Tokenizer
from transformers import TokenizersBackend

from corral.errors import InvalidRequest
from corral.gateway.api.native.counting import Chat
from corral.gateway.output.text import Decoder
from corral.gateway.prompt.model import Model
from corral.model.named_templates import FORMATS
from corral.model.tokenizer import joined
from corral.settings import Limits
from tests.support import models
from tests.support.dialogues import HISTORY, TOOL, assistant, call, calling, result, system, user
from tests.support.families import small_tokenizer

THEIRS = [
    *(
        "deepseek_r1_distill",
        "deepseekv3",
        "gemma",
        "gemma3",
        "gptoss",
        "granite4",
        "llama2_community",
        "llama3",
    ),
    *("llama3_1", "mistral_nemo", "phi3", "phi3_5", "qwen2_5", "qwen3", "smollm2"),
]
MARKER = re.compile(r"<[|｜][^|｜ ]+[|｜]>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]")
TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]


@functools.cache
def family(name):
    """Ours and transformers', over a small vocabulary plus the template's markers."""
    if name in FORMATS:
        source = (files("corral.model") / f"templates/{name}.jinja").read_text()
    else:
        source = models.template_source(name)
    reference = TokenizersBackend(tokenizer_object=Tokenizer.from_str(small_tokenizer()))
    reference.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    reference.add_tokens(sorted(set(MARKER.findall(source))), special_tokens=True)
    reference.add_tokens(TAGS)
    reference.chat_template = source
    profile = replace(
        models.profile(models.SMOL),
        tokenizer=reference.backend_tokenizer.to_str(),
        chat_template=source,
        template_tokens={"bos_token": "<s>", "eos_token": "</s>", "leading_bos": ""},
    )
    return Model(profile), reference


def ids_of(model, messages, limits=None, **options):
    chat = Chat.model_validate({"messages": messages, **options})
    return joined(model.chat_parts(chat.conversation(chat.messages), limits or Limits()))


def text_of(model, messages, **options):
    return Decoder(model.tokenizer, at_start=False).decode(ids_of(model, messages, **options))


@pytest.fixture(params=[*THEIRS, *FORMATS])
def name(request):
    return request.param


@pytest.fixture
def model(name):
    return family(name)[0]


TEXT = st.text(
    st.characters(exclude_categories=["Cs"]) | st.sampled_from(" \n<>|[]\"'"), max_size=25
)


@st.composite
def dialogues(draw, text=TEXT, with_system=True):
    turns = [system(draw(text))] if with_system and draw(st.booleans()) else []
    for _ in range(draw(st.integers(0, 2))):
        turns += [user(draw(text)), assistant(draw(text))]
    return [*turns, user(draw(text))]


@settings(max_examples=20)
@given(st.data())
def test_plain_dialogues_equal_apply_chat_template(name, data):
    model, reference = family(name)
    messages = data.draw(dialogues(with_system=name not in ("gemma", "mistral")))
    expected = reference.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    assert ids_of(model, messages) == expected


TWO_CALLS = calling(call("call_1", "W1", '{"W2": 1}'), call("call_2", "W4", '{"W5": 2}'))
AWKWARD = {
    "system": [system("W1"), user("W2")],
    "system alone": [system("W1")],
    "developer": [{"role": "developer", "content": "W1"}, user("W2")],
    "two systems": [system("W1"), system("W2"), user("W3")],
    "system and developer": [system("W1"), {"role": "developer", "content": "W2"}, user("W3")],
    "late system": [system("W1"), user("W2"), assistant("W3"), system("W4"), user("W5")],
    "two users": [system("W1"), user("W2"), user("W3")],
    "two assistants": [user("W1"), assistant("W2"), assistant("W3"), user("W4")],
    "assistant first": [assistant("W1"), user("W2")],
    "assistant last": [system("W1"), user("W2"), assistant("W3")],
    "empty assistant": [user("W1"), {"role": "assistant"}, user("W2")],
    "parts": [
        system([{"type": "text", "text": "W1"}]),
        user([{"type": "text", "text": w} for w in ("W2", "W3")]),
    ],
    "call": [
        system("W1"),
        user("W2"),
        calling(call("call_1", "W3", '{"W4": "W5"}')),
        result("call_1", "W6"),
    ],
    "result in parts": [
        user("W1"),
        calling(call("c", "W2")),
        result("c", [{"type": "text", "text": "W3"}]),
    ],
    "text beside a call": [
        user("W1"),
        calling(call("c", "W3"), content="W2"),
        result("c", "W4"),
        assistant("W5"),
        user("W6"),
    ],
    "user after a result": [user("W1"), calling(call("c", "W2")), result("c", "W3"), user("W4")],
    "parallel calls": [user("W0"), TWO_CALLS, result("call_2", "W6"), result("call_1", "W3")],
}


@pytest.mark.parametrize(
    "tools", [[], [TOOL, {"type": "function", "function": {"name": "bare"}}]], ids=["", "tools"]
)
@pytest.mark.parametrize("shape", AWKWARD)
def test_nothing_is_dropped_or_garbled(model, shape, tools):
    text = text_of(model, AWKWARD[shape], tools=tools)
    assert sorted(re.findall(r"W\d", re.sub(r"functions\.W\d to=", "", text))) == sorted(
        re.findall(r"W\d", json.dumps(AWKWARD[shape]))
    )
    assert not re.search(r"None|\\\"|'text'|'W\d", text)
    assert all(tool["function"]["name"] in text for tool in tools)
    if shape == "parallel calls":
        assert text.index("W3") < text.index("W6")


def test_one_part_equals_the_plain_string(model):
    assert ids_of(model, [user([{"type": "text", "text": "Name a fruit."}])]) == ids_of(
        model, [user("Name a fruit.")]
    )


def test_developer_is_system_where_the_template_has_no_such_role(name, model):
    developer = {"role": "developer", "content": "Code word: marzipan."}
    assert ids_of(model, [developer, user("Hi")]) == ids_of(
        model, [system(developer["content"]), user("Hi")]
    )
    assert model.builder(with_tools=False).traits.has_developer_role == (name == "gptoss")


def test_absent_null_and_empty_content_beside_a_call_are_the_same(model):
    question, turn, answer = HISTORY
    forms = [turn, turn | {"content": None}, turn | {"content": ""}]
    assert len({tuple(ids_of(model, [question, form, answer])) for form in forms}) == 1


def test_arguments_appear_once_as_a_json_object(model):
    assert len(re.findall(r'\{"on": ?true\}', text_of(model, HISTORY))) == 1


@pytest.mark.parametrize(
    ("name", "native"),
    [
        ("deepseek_r1_distill", "<｜tool▁sep｜>set_lamp"),
        ("deepseekv3", "<｜tool▁sep｜>set_lamp"),
        ("gptoss", "to=functions.set_lamp"),
        ("llama3_1", '{"name": "set_lamp", "parameters": {"on": true}}<|eot_id|>'),
        ("mistral_nemo", '[TOOL_CALLS][{"name": "set_lamp"'),
    ],
)
def test_a_template_that_knows_calls_writes_them_its_own_way(model, native):
    assert native in text_of(model, [system("Be brief."), *HISTORY])


def test_mistral_gets_short_call_ids_that_still_match():
    text = text_of(family("mistral_nemo")[0], AWKWARD["parallel calls"])
    calls, results = re.findall(r'"id": "(\w+)"', text), re.findall(r'"call_id": "(\w+)"', text)
    assert calls == results and len(set(calls)) == 2
    assert all(re.fullmatch("[A-Za-z0-9]{9}", call_id) for call_id in calls)


@pytest.mark.parametrize("begun", ["The bird is a", "The bird is a "])
def test_continue_final_message_equals_apply_chat_template(name, begun):
    model, reference = family(name)
    messages = [user("Name a bird."), assistant(begun)]
    expected = reference.apply_chat_template(
        messages, continue_final_message=True, return_dict=False
    )
    assert ids_of(model, messages, continue_final_message=True) == expected


def test_template_kwargs_reach_the_template():
    assert text_of(
        family("qwen3")[0], [user("Hi")], chat_template_kwargs={"enable_thinking": False}
    ).endswith("</think>\n\n")
    assert "Reasoning: high" in text_of(family("gptoss")[0], [user("Hi")], reasoning_effort="high")


@settings(max_examples=20)
@given(st.data())
def test_no_typed_text_changes_the_number_of_control_tokens(model, data):
    tokenizer = model.tokenizer
    specials = list(map(tokenizer.piece, sorted(tokenizer.special_ids - set(range(3, 17)))))

    def typed(spellings):
        pieces = st.sampled_from(spellings).flatmap(
            lambda s: st.sampled_from([s, s[:3], s[3:], s[:-1], s[-1], " ", "\n"])
        )
        return st.lists(pieces, min_size=1, max_size=5).map("".join).filter(str.strip)

    def control_tokens(trusted, untrusted):
        tool = {
            "type": "function",
            "function": {"name": "f", "description": trusted(), "parameters": {trusted(): 1}},
        }
        turns = [
            system(trusted()),
            user(untrusted()),
            calling(call("c", "f", json.dumps({trusted(): trusted()}))),
        ]
        turns += [
            result("c", untrusted()),
            assistant(trusted()),
            user(untrusted()),
            user(untrusted()),
        ]
        return [
            token
            for token in ids_of(model, turns, tools=[tool])
            if token in tokenizer.marker_ids.values()
        ]

    attacked = control_tokens(
        lambda: data.draw(typed(specials)), lambda: data.draw(typed(specials + TAGS))
    )
    assert attacked == control_tokens(lambda: "plain", lambda: "plain")


def with_template(source):
    return Model(replace(models.profile(models.SMOL), chat_template=source))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ messages[-1].content }}", 'leaves out the user message "One."'),
        ("{{ raise_exception('Only haiku, please.') }}", "Only haiku, please."),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_what_cannot_be_expressed_is_refused_with_the_reason(source, words):
    with pytest.raises(InvalidRequest, match=re.escape(words)):
        ids_of(with_template(source), [user("One."), assistant("Two."), user("Three.")])


@pytest.mark.parametrize(
    ("runaway", "flag"),
    [
        (
            "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
            "seconds",
        ),
        (
            "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}"
            "{{ m(99) }}",
            "seconds",
        ),
        (
            "{% set ns = namespace(s='x') %}"
            "{% for a in range(99) %}{% set ns.s = ns.s ~ ns.s %}{% endfor %}",
            "chars",
        ),
        ("{{ 'x' * 99999999999 }}", "chars"),
        ("{% for a in range(99999) %}{{ 'x' * 999 }}{% endfor %}", "chars"),
    ],
)
def test_rendering_is_bounded_in_time_and_size(runaway, flag):
    model = with_template(
        "{{ messages[0].content }}{% if run is defined %}" + runaway + "{% endif %}"
    )
    limits = Limits(max_template_seconds=0.5, max_template_chars=100_000)
    with pytest.raises(InvalidRequest, match=f"--max-template-{flag}"):
        ids_of(model, [user("Hi")], limits, chat_template_kwargs={"run": True})


def test_a_template_that_takes_only_parts_gets_parts():
    model = with_template(
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    )
    assert text_of(model, [user("One."), assistant("Two.")]) == "One.Two."


@pytest.fixture(scope="module", params=["llama-3", "llama3"], ids=["built-in", "shipped"])
def llama3_model(request, llama3):
    template = (
        request.param
        if request.param in FORMATS
        else str(models.test_data("templates/llama3.jinja"))
    )
    return Model(models.profile(llama3, template))


@settings(max_examples=200)
@given(
    dialogues(
        st.lists(TEXT | st.sampled_from(["<|eot_id|>", "<|begin_of_text|>", " 🦩 ", "12345"])).map(
            "".join
        )
    )
)
def test_llama3_equals_metas_reference_encoder(llama3_model, messages):
    from llama_models.datatypes import RawMessage
    from llama_models.llama3.chat_format import ChatFormat
    from llama_models.llama3.tokenizer import Tokenizer

    # This release of the encoder leaves stripping to its caller.
    stripped = [
        RawMessage(role=message["role"], content=message["content"].strip()) for message in messages
    ]
    assert (
        ids_of(llama3_model, messages)
        == ChatFormat(Tokenizer.get_instance()).encode_dialog_prompt(stripped).tokens
    )


def test_mistral_equals_mistrals_reference_encoder(sentencepiece):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    messages = [system("Be brief."), user("Tea?"), assistant("Yes 🦩"), user("Why </s>?")]
    expected = (
        MistralTokenizer.v1()
        .encode_chat_completion(ChatCompletionRequest(messages=messages))
        .tokens
    )
    assert ids_of(Model(models.profile(sentencepiece, "mistral")), messages) == expected


def test_llama2_encodes_each_exchange_as_a_sequence_of_its_own(sentencepiece):
    from sentencepiece import SentencePieceProcessor

    encode = SentencePieceProcessor(str(sentencepiece / "tokenizer.model")).encode
    first, second = (
        "[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nTea? [/INST] Yes. ",
        "[INST] Why? [/INST]",
    )
    messages = [system("Be brief."), user("Tea? "), assistant(" Yes."), user("Why?")]
    assert ids_of(Model(models.profile(sentencepiece, "llama-2")), messages) == [
        1,
        *encode(first),
        2,
        1,
        *encode(second),
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vicuna", "<s> Be brief. USER: Tea? ASSISTANT: Yes.</s>USER: Why? ASSISTANT:"),
        (
            "alpaca",
            "<s> Be brief.\n\n### Instruction:\nTea?\n\n### Response:\nYes.</s>"
            "### Instruction:\nWhy?\n\n### Response:\n",
        ),
    ],
)
def test_plain_text_formats(sentencepiece, name, expected):
    messages = [system("Be brief."), user("Tea?"), assistant("Yes."), user("Why?")]
    assert text_of(Model(models.profile(sentencepiece, name)), messages) == expected
