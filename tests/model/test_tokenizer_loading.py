"""Mistral's and tiktoken's tokenizers give the ids that their makers' own code gives."""

import base64
import json
from importlib.resources import files

import pytest
import tiktoken
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer, TokenizersBackend
from transformers.convert_slow_tokenizer import TikTokenConverter

from corral.errors import SetupError
from corral.model.profile_builder import read_profile
from corral.model.tokenizer import load_tokenizer
from corral.settings import ProfileSettings
from tests.support import models
from tests.support.hub import MODEL

SAMPLE = "'The' iPhone isn't 12345 a/b.\n/c  the中文and \n\n  x \n"
TEXTS = st.lists(st.text() | st.sampled_from([*SAMPLE.split(" "), " ", "\n"])).map("".join)
RANKS = 3000
MARKERS = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 5: "<think>"}
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
# A class in the manner of Kimi's. Its pattern has what the two regex engines might read otherwise.
OWN_CLASS = r"""
import base64, pathlib, tiktoken, unicodedata
from transformers import PreTrainedTokenizer

class Own(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}
    num_reserved_special_tokens = 8
    pat_str = "|".join([
        r"\p{Han}+", r" ?\p{Lu}?[\p{L}&&[^\p{Han}\p{Lu}]]+(?i:'t)?", r"\p{N}{1,2}+",
        r"\s+$", r"\s+(?!\S)", r"\s", r"\S",
    ])

    def __init__(self, vocab_file, added_tokens_decoder, **options):
        lines = map(str.split, pathlib.Path(vocab_file).read_text().splitlines())
        ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        self.markers = {
            str(added_tokens_decoder.get(n, f"<|reserved_token_{n}|>")): n
            for n in range(len(ranks), len(ranks) + self.num_reserved_special_tokens)
        }
        self.model = tiktoken.Encoding(
            "own", pat_str=self.pat_str, mergeable_ranks=ranks, special_tokens=self.markers
        )
        super().__init__(added_tokens_decoder=added_tokens_decoder, **options)

    vocab_size = property(lambda self: self.model.n_vocab)

    def get_vocab(self):
        return dict(self.markers)

    def encode(self, text, add_special_tokens=True):
        return self.model.encode(text, allowed_special="all")
"""


@pytest.fixture(scope="module")
def tekken():
    """Mistral's real pattern, and the first of its real ranks."""
    content = json.loads((files("mistral_common") / "data/tekken_240911.json").read_bytes())
    ranks = {base64.b64decode(t["token_bytes"]): t["rank"] for t in content["vocab"][:RANKS]}
    return tiktoken.Encoding(
        "tekken", pat_str=content["config"]["pattern"], mergeable_ranks=ranks, special_tokens={}
    )


def write_ranks(path, ranks):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"".join(b"%b %d\n" % (base64.b64encode(t), n) for t, n in ranks.items()))
    return path


def profile_of(folder, **settings):
    return read_profile(str(folder), ProfileSettings(**settings))


def make_mistral(folder, ranks, config, **converter_options):
    ranks_file = write_ranks(folder / "ranks", ranks)
    converted = TikTokenConverter(str(ranks_file), **converter_options).converted()
    TokenizersBackend(tokenizer_object=converted).save_pretrained(folder)
    models.edit_json(folder / "config.json", **config)
    return folder


def make_kimi(folder, tekken, source=OWN_CLASS, model_type="kimi_k2"):
    # With digits in pairs and fours, so that the ids show how a number was split.
    ranks = dict(list(tekken._mergeable_ranks.items())[:-4])
    ranks |= {token: len(ranks) + n for n, token in enumerate([b"12", b"34", b"1234", b" \n"])}
    write_ranks(folder / "tiktoken.model", {token: n for n, token in enumerate(ranks)})
    (folder / "tokenization_own.py").write_text(source)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    models.edit_json(folder / "config.json", model_type=model_type)
    models.edit_json(
        folder / "tokenizer_config.json",
        auto_map={"AutoTokenizer": ["tokenization_own.Own", None]},
        tokenizer_class="Own",
        bos_token="[BOS]",
        eos_token="[EOS]",
        added_tokens_decoder={
            len(ranks) + n: {"content": text, "special": text != "<think>"}
            for n, text in MARKERS.items()
        },
    )
    return folder


@pytest.fixture(autouse=True)
def own_caches(tmp_path, monkeypatch):
    """Keep copies of the tests' code and ranks out of the user's caches."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "py"))
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "mistral", "transformers_version": "4.50.0"},
        {"model_type": "mistral3", "transformers_version": "5.1.0"},
    ],
)
def test_tekken_with_gpt4s_pattern_gets_its_own(tmp_path, tekken, config):
    folder = make_mistral(tmp_path, tekken._mergeable_ranks, config)
    assert models.reference_tokenizer(folder).encode(SAMPLE) != tekken.encode(SAMPLE)
    profile = profile_of(folder)
    assert "split pattern" in profile.sources
    tokenizer = load_tokenizer(profile.tokenizer)

    @given(TEXTS)
    @example(SAMPLE)
    def check(text):
        assert tokenizer.encode(text) == tekken.encode(text)

    check()


@pytest.mark.parametrize("case", ["right pattern", "other vocabulary", "other architecture"])
def test_other_tokenizers_are_left_as_they_are(tmp_path, tekken, case):
    folder = make_mistral(
        tmp_path,
        tekken._mergeable_ranks | ({b"10": RANKS} if case == "other vocabulary" else {}),
        {"model_type": "llama" if case == "other architecture" else "mistral"},
        **({"pattern": tekken._pat_str} if case == "right pattern" else {}),
    )
    profile = profile_of(folder)
    assert profile.tokenizer == models.reference_tokenizer(folder).backend_tokenizer.to_str()
    assert "split pattern" not in profile.sources


@pytest.mark.parametrize("model_type", ["kimi_k2", "deepseek_v3"])
def test_a_tiktoken_class_is_converted_alike_whether_it_is_read_or_run(
    tmp_path, tekken, model_type
):
    folder = make_kimi(tmp_path / "kimi", tekken, model_type=model_type)
    profile = profile_of(folder)
    assert not list(tmp_path.glob("py/**/tokenization_own.py"))
    assert profile_of(folder, trust_remote_code=True) == profile

    own = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    tokenizer, first = load_tokenizer(profile.tokenizer), own.markers["[BOS]"]
    assert (len(tokenizer), tokenizer.marker_ids) == (own.vocab_size, own.markers)
    assert first + 5 not in tokenizer.special_ids and first + 2 in tokenizer.special_ids
    assert profile.stop_ids == {first + 1: ["tokenizer"], first + 2: ["chat template"]}
    assert (profile.chat_template, profile.template_tokens["bos_token"]) == (TEMPLATE, "[BOS]")

    @given(st.lists(TEXTS | st.sampled_from(list(own.markers))).map("".join))
    @example(SAMPLE)
    def check(text):
        assert tokenizer.encode(text) == own.encode(text)

    check()


def test_a_hub_models_class_is_read_and_its_pattern_is_part_of_the_revision(hub, tmp_path, tekken):
    folder = make_kimi(tmp_path / "kimi", tekken)
    hub.commit(folder)
    before = profile_of(folder)
    assert profile_of(MODEL).tokenizer == before.tokenizer
    (folder / "tokenization_own.py").write_text(OWN_CLASS.replace("{1,2}", "{1,3}"))
    assert profile_of(folder).revision != before.revision


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('pat_str = "|".join', "pat_str = chr(124).join"),
        (
            "return self.model.encode(text,",
            "return [self.markers['[BOS]']] * add_special_tokens"
            " + self.model.encode(unicodedata.normalize('NFC', text),",
        ),
    ],
    ids=["computed pattern", "normalizes and adds a BOS"],
)
def test_a_class_that_cannot_be_read_needs_trust(tmp_path, tekken, old, new):
    folder = make_kimi(tmp_path / "kimi", tekken, OWN_CLASS.replace(old, new))
    with pytest.raises(SetupError, match=r"tokenization_own\.py.*--trust-remote-code"):
        profile_of(folder)
    tokenizer = load_tokenizer(profile_of(folder, trust_remote_code=True).tokenizer)
    own, text = AutoTokenizer.from_pretrained(folder, trust_remote_code=True), f"{SAMPLE}e\u0301"
    assert tokenizer.bos_ids + tokenizer.encode(text) == own.encode(text)


def test_a_conversion_with_other_ids_than_the_running_class_is_refused(tmp_path, tekken):
    source = OWN_CLASS.replace("encode(text,", "encode(text.lower(),")
    with pytest.raises(SetupError, match="the ids of a sample text differ"):
        profile_of(make_kimi(tmp_path / "kimi", tekken, source), trust_remote_code=True)


def test_ranks_that_come_with_no_pattern_get_the_default_and_a_warning(tmp_path, tekken, caplog):
    write_ranks(tmp_path / "tiktoken.model", tekken._mergeable_ranks)
    models.edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    tokenizer = load_tokenizer(profile_of(tmp_path).tokenizer)
    assert tokenizer.encode(SAMPLE) == models.reference_tokenizer(tmp_path).encode(SAMPLE)
    assert "default pattern" in caplog.text
