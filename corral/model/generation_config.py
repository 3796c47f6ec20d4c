"""Reads generation_config.json. Each of its keys is applied, refused, or known to do nothing."""

from collections import defaultdict
from typing import Annotated, Any

import msgspec

from corral.errors import SetupError, quote
from corral.model.checkpoint import Checkpoint
from corral.model.config import stated_text_config
from corral.protocol.profile import AnswerEnds
from corral.protocol.wire import BAN, Cutoffs, Sampling, TokenRules

_FILE = "generation_config.json"

Count = Annotated[int, msgspec.Meta(ge=0)]
Run = Annotated[list[Count], msgspec.Meta(min_length=1)]


class GenerationConfig(msgspec.Struct, frozen=True):
    """The keys that Corral applies. Each has the value at which it does nothing."""

    do_sample: bool = True
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    top_h: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: Count = 0
    encoder_no_repeat_ngram_size: Count = 0
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[Run] = []
    sequence_bias: list[tuple[Run, float]] = []
    forced_bos_token_id: Count | None = None
    forced_eos_token_id: int | list[int] | None = None
    eos_token_id: Any = None
    min_length: Count = 0
    min_new_tokens: Count | None = None
    stop_strings: str | list[str] = []


REFUSED: dict[str, object] = {
    "constraints": None,
    "dola_layers": None,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "num_beams": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "watermarking_config": None,
}
"""The keys that no engine applies, each with the value at which it does nothing."""

LEFT_TO_THE_REQUEST = {"max_length", "max_new_tokens", "max_time", "num_return_sequences"}

WITHOUT_EFFECT = {
    # They concern only beam search, which is refused.
    *("diversity_penalty", "early_stopping", "length_penalty", "low_memory", "num_beam_groups"),
    # They concern only drafts, which each engine makes in its own way.
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_ensemble_weight"),
    *("assistant_lookbehind", "is_assistant", "max_matching_ngram_size", "num_assistant_tokens"),
    *("num_assistant_tokens_schedule", "prompt_lookup_num_tokens", "speculation_type"),
    *("target_lookbehind", "use_mtp"),
    # They say how transformers computes, or what else it returns.
    *("cache_config", "cache_implementation", "compile_config", "continuous_batching_config"),
    *("disable_compile", "max_cache_len", "output_attentions", "output_hidden_states"),
    *("output_logits", "output_scores", "prefill_chunk_size", "renormalize_logits"),
    *("return_dict_in_generate", "transformers_version", "use_cache"),
    # No prompt is empty or padded, and logits that are not numbers are reported as an error.
    *("bos_token_id", "decoder_start_token_id", "pad_token_id", "remove_invalid_values"),
}


def read_generation_config(checkpoint: Checkpoint) -> GenerationConfig:
    name, stated = _stated(checkpoint)
    try:
        return msgspec.convert(stated, GenerationConfig, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"{name} has a wrong value: {error}.") from error


def check_generation_config(checkpoint: Checkpoint) -> None:
    """Refuse a checkpoint that asks for a way to generate which no engine has."""
    name, stated = _stated(checkpoint)
    if stated.get("do_sample") is True or stated.get("top_k") in (0, 1):
        stated.pop("penalty_alpha", None)  # Then transformers runs no contrastive search either.
    for key, neutral in REFUSED.items():
        if stated.get(key, neutral) != neutral:
            raise SetupError(
                f"{name} of {checkpoint.model} sets {key} to {quote(stated[key])}, which Corral "
                "cannot apply. To do without it, serve a copy of the model without that key."
            )


def default_sampling(config: GenerationConfig, vocab_size: int) -> Sampling:
    """Return how the checkpoint wants its tokens to be chosen."""
    logit_bias = defaultdict[int, float](float)
    sequence_bias = []
    for run, bias in _biased_runs(config):
        if not all(0 <= token_id < vocab_size for token_id in run):
            continue
        if len(run) == 1:
            logit_bias[run[0]] += bias
        else:
            sequence_bias.append((run, bias))
    rules = TokenRules(
        sequence_bias=sequence_bias,
        begin_suppress_tokens=[each for each in config.begin_suppress_tokens if each >= 0],
        forced_bos_token_id=config.forced_bos_token_id,
        no_repeat_ngram_size=config.no_repeat_ngram_size,
        encoder_no_repeat_ngram_size=config.encoder_no_repeat_ngram_size,
    )
    cutoffs = Cutoffs(
        top_h=config.top_h,
        typical_p=min(config.typical_p, 1.0),
        epsilon=config.epsilon_cutoff if 0 < config.epsilon_cutoff < 1 else 0.0,
        eta=config.eta_cutoff if 0 < config.eta_cutoff < 1 else 0.0,
    )
    return Sampling(
        temperature=config.temperature if config.do_sample else 0.0,
        top_k=config.top_k,
        top_p=config.top_p,
        min_p=config.min_p,
        repetition_penalty=config.repetition_penalty,
        logit_bias=dict(logit_bias),
        rules=None if rules == TokenRules() else rules,
        cutoffs=None if cutoffs == Cutoffs() else cutoffs,
    )


def answer_ends(config: GenerationConfig, marker_ids: dict[str, int]) -> AnswerEnds:
    """Return where the checkpoint wants its answers to end, apart from its stop ids."""
    return AnswerEnds(
        min_tokens=config.min_new_tokens or 0,
        min_length=config.min_length if config.min_new_tokens is None else 0,
        stop_strings=[stop for stop in _listed(config.stop_strings) if stop not in marker_ids],
        keeps_last_place=config.forced_eos_token_id is not None,
    )


def stated_stop_ids(config: GenerationConfig, marker_ids: dict[str, int]) -> list[Any]:
    """Return the end tokens, and the stop strings that are markers and so never become text."""
    markers = [marker_ids[stop] for stop in _listed(config.stop_strings) if stop in marker_ids]
    return [*_listed(config.eos_token_id), *markers]


def _stated(checkpoint: Checkpoint) -> tuple[str, dict[str, Any]]:
    """Return the file that transformers takes the settings from, and the values that it sets."""
    if checkpoint.has(_FILE):
        name, stated = _FILE, checkpoint.read_json(_FILE)
    else:
        name, stated = "config.json", stated_text_config(checkpoint)
    return name, {key: value for key, value in stated.items() if value is not None}


def _biased_runs(config: GenerationConfig) -> list[tuple[list[int], float]]:
    """Return each run of tokens whose last is biased, with that bias."""
    # Of a run that is listed twice, transformers takes the last bias.
    biases = {tuple(run): max(bias, BAN) for run, bias in config.sequence_bias}
    ends = [[token_id] for token_id in _listed(config.eos_token_id)]
    banned = [run for run in config.bad_words_ids if run not in ends]
    banned += [[token_id] for token_id in config.suppress_tokens]
    biases |= dict.fromkeys(map(tuple, banned), BAN)
    return [(list(run), bias) for run, bias in biases.items()]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
