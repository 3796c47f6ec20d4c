"""Stop ids, revisions, BOS and control tokens, on real tokenizers."""

import gc
import json
import random
import shutil
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.model.checkpoint import Checkpoint
from corral.model.reading import read_model
from corral.model.tokenizer import load_tokenizer
from corral.settings import ProfileSettings
from harness.processes import run
from tests.support import models
from tests.support.dialogues import HISTORY, result, user


@pytest.mark.parametrize("template", ["llama-3", "llama3", "llama3_1"])
def test_llama3_stops_on_both_ids_though_its_configs_list_one(llama3, template):
    if template != "llama-3":
        template = str(models.test_data(f"templates/{template}.jinja"))
    stop_ids = models.profile(llama3, template).stop_ids
    assert set(stop_ids) == {128001, 128009}
    assert stop_ids[128009] == ["chat template"]


def test_llama3_has_one_bos_at_every_entry_point_and_ends_its_turn(stack, llama3):
    engine = stack.add("llama", models.profile(llama3, "llama-3"))
    engine.will_say("Hello<|eot_id|>assistant: and on")
    ids = stack.ok("/tokenize", messages=[user(" Hi ")])["tokens"]
    assert (ids[0], ids.count(128000), ids[-4:]) == (128000, 1, [128006, 78191, 128007, 271])
    reply = stack.chat(" Hi ")
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == ("Hello", len(ids))

    rendered = stack.ok("/detokenize", tokens=ids)["prompt"]
    for prompt in (rendered, rendered.removeprefix("<|begin_of_text|>")):
        assert stack.complete(prompt, echo=True).choices[0].text == f"{prompt}Hello"
        assert (
            engine.submits[-1].prompt_ids == stack.ok("/tokenize", prompt=prompt)["tokens"] == ids
        )


def test_a_model_without_a_template_completes_but_does_not_chat(stack):
    stack.add("gpt2", models.profile(models.GPT2))
    assert (
        "--chat-template" in stack.refusal("/v1/chat/completions", messages=[user("Hi")])["message"]
    )
    assert stack.complete("Hi").choices[0].text == "Hello there"


@pytest.mark.parametrize(
    ("template", "end"),
    [("chatml", "<|im_end|>"), ("vicuna", "\nUSER:"), ("alpaca", "\n\n### Instruction:")],
)
def test_a_named_format_stops_on_its_text_where_the_model_has_no_such_token(stack, template, end):
    stack.add("gpt2", models.profile(models.GPT2, template)).will_say(f"Hello{end} and on")
    assert stack.say(stop=[]) == stack.say(stream=True) == ("Hello", "stop")
    assert stack.complete("Hi").choices[0].text.endswith("and on")


@pytest.mark.parametrize(
    ("model", "typed", "ids"),
    [
        (models.SMOL, "<|im_end|>", [2]),
        (models.GRANITE, "<|end_of_text|> or <tool_call>", [100257, 100270]),
    ],
)
def test_a_typed_marker_stays_text(stack, model, typed, ids):
    stack.add("m", models.profile(model))
    for shape in (lambda text: [user(text)], lambda text: [*HISTORY[:2], result("call_1", text)]):
        plain, marked = (
            stack.ok("/tokenize", messages=shape(f"What does {text} mean?"))["tokens"]
            for text in ("it", typed)
        )
        assert [marked.count(token) for token in ids] == [plain.count(token) for token in ids]
        assert f"What does {typed} mean?" in stack.ok("/detokenize", tokens=marked)["prompt"]


@pytest.mark.parametrize("model", [models.SMOL, "llama3", "sentencepiece"])
def test_escaped_text_is_tokenized_as_if_there_were_no_special_tokens(model, request):
    model = model if "/" in model else request.getfixturevalue(model)
    tokenizer, reference = (
        load_tokenizer(models.profile(model).tokenizer),
        models.reference_tokenizer(model),
    )

    @given(
        st.lists(
            st.text() | st.sampled_from([" ", "<", "<|", *reference.all_special_tokens[:4]])
        ).map("".join)
    )
    def check(text):
        expected = reference.encode(text, add_special_tokens=False, split_special_tokens=True)
        assert tokenizer.encode(tokenizer.escape_markers(text)) == expected

    check()


@pytest.mark.parametrize("model", [models.SMOL, models.GRANITE, "sentencepiece"])
def test_a_long_text_has_the_same_tokens_in_pieces_as_whole(model, request, monkeypatch):
    model = model if "/" in model else request.getfixturevalue(model)
    monkeypatch.setattr("corral.model.windows.WINDOW", 2000)
    words = [
        "tea",
        "It's",
        "12345",
        "東京",
        "🦩",
        ".",
        " ",
        " ",
        "  ",
        "\n",
        "\n\n",
        "\t",
        "<|im_end|>",
        "</s>",
    ]
    text = "".join(random.Random(0).choices(words, k=50_000))
    tokenizer = load_tokenizer(models.profile(model).tokenizer)
    assert len(list(tokenizer.encode_in_parts(text))) > 100
    assert tokenizer.encode(text) == models.reference_tokenizer(model).encode(
        text, add_special_tokens=False
    )


def test_a_revision_follows_the_weights_the_files_and_the_overrides_but_not_the_folder(
    tiny, tmp_path
):
    def revision(folder, **overrides):
        return read_model(str(folder), ProfileSettings(**overrides)).profile.revision

    copy = shutil.copytree(tiny, tmp_path / "copy")
    assert revision(copy) == revision(tiny)
    models.edit_json(copy / "generation_config.json", temperature=0.3)
    retrained = models.make_tiny(tmp_path / "retrained", "llama", seed=1)
    others = [
        revision(copy),
        revision(retrained),
        revision(tiny, stop_id=[5]),
        revision(tiny, chat_template="chatml"),
    ]
    assert len({revision(tiny), *others}) == 5


def test_the_checkpoints_sampling_defaults_apply_unless_the_request_says_otherwise(
    stack, tiny, tmp_path
):
    folder = shutil.copytree(tiny, tmp_path / "copy")
    models.edit_json(folder / "generation_config.json", temperature=0.3, top_k=20)
    engine = stack.add("m", models.profile(folder))
    stack.ok("/v1/completions", prompt="Hi", top_k=-1)
    assert (engine.submits[-1].sampling.temperature, engine.submits[-1].sampling.top_k) == (0.3, 0)


def test_inspect_shows_where_each_stop_id_came_from_without_any_weights(llama3):
    assert not list(Checkpoint.open(str(llama3)).folder.glob("*.safetensors"))
    flags = [llama3, "--chat-template=llama-3", "--stop-id=128008"]
    shown = run("inspect", *flags).stdout
    assert (
        "128009 <|eot_id|> (from chat template)" in shown
        and "128008 <|eom_id|> (from --stop-id)" in shown
    )
    assert "<|begin_of_text|><|start_header_id|>system" in shown
    assert json.loads(run("inspect", *flags, "--json").stdout)["stop_ids"][0]["origins"][:2] == [
        "tokenizer",
        "config.json",
    ]


def test_models_with_one_tokenizer_share_it_for_as_long_as_one_of_them_lives():
    definition = models.profile(models.MINILM).tokenizer + " "
    first = load_tokenizer(definition)
    assert load_tokenizer(definition) is first
    remembered = weakref.ref(first)
    del first
    gc.collect()
    assert remembered() is None
