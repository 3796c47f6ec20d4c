"""Checkpoints with random weights, which need no download."""

import functools
from pydoc_data.topics import topics

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@functools.cache
def trained_tokenizer():
    """A byte-level BPE of the language reference that comes with Python. Its EOS is 2."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import TokenizersBackend

    bpe, markers = ByteLevelBPETokenizer(), ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    bpe.train_from_iterator(topics.values(), 8000, show_progress=False, special_tokens=markers)
    return TokenizersBackend(
        tokenizer_object=bpe._tokenizer, eos_token=markers[2], chat_template=CHATML
    )


def make_random(folder, architecture, tokenizer=None, *, seed=0, dtype="float32", **config):
    """Save a model of this architecture and config, by default with `trained_tokenizer`."""
    import transformers

    transformers.set_seed(seed)
    tokenizer = tokenizer or trained_tokenizer()
    defaults = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(architecture, **defaults | config)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
