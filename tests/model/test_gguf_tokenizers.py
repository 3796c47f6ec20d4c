"""A GGUF file gives the ids of its checkpoint and of llama.cpp, or is refused."""

import json
import shutil
from importlib.resources import files
from pydoc_data.topics import topics

import pytest
import sentencepiece as spm
from hypothesis import example, given, settings

from corral.errors import SetupError
from corral.gateway.prompt.conversation import Conversation, Message
from corral.gateway.prompt.model import Model
from corral.model.gguf.header import Header
from corral.model.gguf.tokenizer import FAMILIES, build_tokenizer
from corral.model.tokenizer import joined, load_tokenizer
from corral.settings import Limits
from harness.gguf_files import write_gguf
from harness.processes import call
from tests.support import models
from tests.support.gguf_models import HAS_LLAMA_CPP, SAMPLES, TEXTS, vocabulary_file

EVERYTHING = " ".join(SAMPLES)


def metadata_of(model):
    return models.checkpoint(vocabulary_file(model)).gguf.header.metadata


def rebuilt(model, /, **changes):
    """The tokenizer of a checkpoint's file, with other values under `tokenizer.ggml`."""
    changes = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return build_tokenizer(Header("model.gguf", metadata_of(model) | changes, 0))


def test_prompts_and_ends_are_those_of_the_checkpoint(any_model):
    template = None
    if models.checkpoint(any_model).has("tokenizer.model"):
        template = "mistral"
    elif any_model not in (models.SMOL, models.GRANITE):
        template = "llama-3"
    profiles = [models.profile(each, template) for each in (vocabulary_file(any_model), any_model)]
    ours, theirs = map(Model, profiles)
    for name in ("token_bytes", "marker_ids", "special_ids", "bos_ids", "drops_leading_space"):
        assert getattr(ours.tokenizer, name) == getattr(theirs.tokenizer, name), name
    for name in ("chat_template", "template_tokens", "context_length", "sampling", "stop_strings"):
        assert getattr(profiles[0], name) == getattr(profiles[1], name), name
    # The end of a tool call, which Llama 3.1 lists and the first release does not.
    further = {128008} if template == "llama-3" else set()
    assert ours.stop_ids == theirs.stop_ids | further

    @settings(max_examples=30)
    @given(TEXTS)
    @example(EVERYTHING)
    @example(" a ".join(list(theirs.tokenizer.marker_ids)[:30]))
    def check(text):
        assert ours.tokenizer.encode(text) == theirs.tokenizer.encode(text)
        turns = (Message("user", f"Hi {text}"), Message("assistant", "No."), Message("user", text))
        prompts = [
            joined(each.chat_parts(Conversation(turns), Limits())) for each in (ours, theirs)
        ]
        assert prompts[0] == prompts[1]

    check()


def test_sentencepiece_merges_in_the_order_of_its_scores(sentencepiece):
    reference = spm.SentencePieceProcessor(str(sentencepiece / "tokenizer.model"))
    for model in (sentencepiece, vocabulary_file(sentencepiece)):
        for text in (EVERYTHING, topics["types"]):
            assert models.tokenizer_of(model).encode(text) == reference.encode(text)


def test_sentencepiece_in_the_manner_of_gemma(tmp_path):
    """It puts no space before a text, and has runs of white space as tokens of their own."""
    runs = ["\n", "\n\n", "▁▁", "▁▁▁", "▁▁▁▁", "<table>"]
    spm.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["types"].splitlines()),
        model_prefix=str(tmp_path / "tokenizer"),
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=runs,
        minloglevel=2,
    )
    models.edit_json(tmp_path / "config.json", max_position_embeddings=64)
    metadata = metadata_of(tmp_path)
    tokens, types = (list(metadata[f"tokenizer.ggml.{key}"]) for key in ("tokens", "token_type"))
    for token_id in map(tokens.index, runs):
        tokens[token_id], types[token_id] = tokens[token_id].replace("▁", " "), 4
    built = rebuilt(tmp_path, tokens=tokens, token_type=types, add_space_prefix=False)
    ours = load_tokenizer(built.to_str())
    text = f"The <table> {EVERYTHING}{topics['while']}"
    ids = spm.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(text)
    assert ours.encode(text) == ids
    assert b"".join(map(ours.bytes_of, ids)).decode() == text


@pytest.mark.full
def test_gemma_4_and_qwen_are_set_up_as_by_their_classes(sentencepiece):
    from transformers import GemmaTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer

    text = EVERYTHING + " e\u0301 a\u0308"
    for model, kind, changes in [
        (sentencepiece, GemmaTokenizer, {"model": "gemma4"}),
        (models.SMOL, Qwen2Tokenizer, {"pre": "qwen2"}),
        (models.SMOL, Qwen3_5Tokenizer, {"pre": "qwen35"}),
    ]:
        bpe = json.loads(models.profile(model).tokenizer)["model"]
        reference = kind(vocab=bpe["vocab"], merges=list(map(tuple, bpe["merges"])))
        ours = rebuilt(model, merges=list(map(" ".join, bpe["merges"])), **changes)
        expected = reference.encode(text, add_special_tokens=False)
        assert ours.encode(text, add_special_tokens=False).ids == expected


@pytest.mark.full
def test_patterns_are_those_of_their_makers():
    from llama_models.llama4.tokenizer import Tokenizer as Llama4
    from tokenizers import Regex, pre_tokenizers

    tekken = json.loads((files("mistral_common") / "data/tekken_240911.json").read_text())
    for name, pattern in {
        "tekken": tekken["config"]["pattern"],
        "llama4": Llama4.O200K_PATTERN,
    }.items():
        (own,) = FAMILIES[name].patterns
        splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in (own, pattern)]
        assert splits[0].pre_tokenize_str(EVERYTHING) == splits[1].pre_tokenize_str(EVERYTHING)


def test_tokens_that_pad_the_embeddings_are_left_out(sentencepiece):
    metadata = metadata_of(sentencepiece)
    tokens = [*metadata["tokenizer.ggml.tokens"], "[PAD32000]"]
    types = [*metadata["tokenizer.ggml.token_type"], 5]
    assert rebuilt(sentencepiece, tokens=tokens, token_type=types).get_vocab_size() == 32000


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"pre": None}, "does not say how a text is split"),
        ({"pre": "default"}, "does not say how a text is split"),
        ({"pre": "falcon"}, 'its pre-tokenizer, "falcon".* --engine remote'),
        ({"model": "rwkv"}, 'its kind, "rwkv"'),
        ({"merges": None}, "no merges"),
        ({"merges": ["Ġnosuch token"]}, "damaged: its merges"),
        ({"token_type": None}, "which tokens are special"),
        ({"tokens": ["a", "a"], "token_type": [1, 1]}, "a token twice"),
        ({"tokens": "a"}, "tokenizer.ggml.tokens is of the wrong type"),
        ({"model": "llama", "scores": [-1000.0] * 49152}, "order of the merges"),
        ({"model": "llama", "scores": [-1.5, -2.25] * 24576}, "Unigram"),
        ({"model": "llama", "scores": [-1.0, -2.0] * 24576}, "single bytes"),
    ],
)
def test_what_would_not_be_exact_is_refused(changes, reason):
    with pytest.raises(SetupError, match=reason):
        rebuilt(models.SMOL, **changes)


if HAS_LLAMA_CPP:

    def llama_cpp_ids(path, text, folder):
        (folder / "text").write_bytes(text.encode())
        flags = ["--ids", "--no-escape", "--log-disable", "--file", folder / "text"]
        return json.loads(call(shutil.which("llama-tokenize"), "--model", path, *flags))

    @pytest.mark.full
    def test_llama_cpp_gives_the_same_ids(any_model, tmp_path):
        text = EVERYTHING + topics["types"]
        if any_model == models.SMOL:  # The one difference, which the manual describes.
            text = "".join(filter(lambda character: not character.isnumeric(), text))
        ours = models.tokenizer_of(vocabulary_file(any_model))
        ids = llama_cpp_ids(vocabulary_file(any_model), text, tmp_path)
        assert joined(ours.encode_prompt_in_parts(text)) == ids

    @pytest.mark.full
    @pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"smollm"}))
    def test_llama_cpp_means_the_same_by_each_name(name, tmp_path):
        path = write_gguf(
            models.GRANITE, tmp_path / "a.gguf", None, changes={"tokenizer.ggml.pre": name}
        )
        ours = build_tokenizer(models.checkpoint(path).gguf.header)
        # llama.cpp only approximates how some patterns treat combining marks.
        text = EVERYTHING.replace("ที่นี่ हिन्दी", "") + topics["types"]
        assert ours.encode(text).ids == llama_cpp_ids(path, text, tmp_path)
