"""Greedy answers from a server, and from transformers."""

import collections
import functools
from concurrent.futures import ThreadPoolExecutor

from tests.support import models

TOPICS = [
    *(
        "rain",
        "why the sky is blue",
        "a flamingo 🦩",
        "the number 1024",
        "bread",
        "東京",
        "chess",
        "tides",
    ),
    *(
        "how to sort a list in Python",
        "owls",
        "the moon " * 30,
        "tea",
        "glass",
        "a good night's sleep",
        "maps",
        "salt",
    ),
]
LENGTH = 16


def ask(topic):
    return [{"role": "user", "content": f"Write a paragraph about {topic}."}]


def spelling_of(model):
    return models.tokenizer_of(model).bytes_of


def expected(model, topic):
    ids = _reference_ids(model, tuple(TOPICS) if topic in TOPICS else (topic,))[topic]
    visible = [t for t in ids if t not in models.profile(model).stop_ids]
    return list(map(spelling_of(model), visible)), models.reference_tokenizer(model).decode(visible)


@functools.cache
def _reference_ids(model, topics):
    """Each topic's answer. Prompts of one length are a batch, which needs no padding."""
    by_length = collections.defaultdict(dict)
    for topic in topics:
        prompt = models.chat_ids(model, ask(topic))
        by_length[len(prompt)][topic] = prompt
    stop = min(models.profile(model).stop_ids)
    return {
        topic: ids
        for prompts in by_length.values()
        for topic, ids in zip(
            prompts,
            models.reference_batch(model, list(prompts.values()), LENGTH, pad_token_id=stop),
            strict=True,
        )
    }


def answer(api, topic):
    """Each token's bytes and the text, and how much of the prompt was cached."""
    reply = api.chat(ask(topic), max_tokens=LENGTH, logprobs=True)
    choice = reply.choices[0]
    tokens = [bytes(entry.bytes) for entry in choice.logprobs.content]
    return (tokens, choice.message.content), reply.usage.prompt_tokens_details.cached_tokens


def answer_all(api):
    with ThreadPoolExecutor(len(TOPICS)) as pool:
        return [result for result, _ in pool.map(lambda topic: answer(api, topic), TOPICS)]
