"""Writes a checkpoint as a GGUF file, since llama.cpp's packages come without a converter.

The metadata is what that converter writes, with what it loses. The weights are those of a Llama.
"""

import json
from pathlib import Path

import gguf
from gguf import TokenType
from sentencepiece import SentencePieceProcessor

from harness import models

# The converter knows a tokenizer by the ids of a test text. Here its size is enough.
_PRE_TOKENIZERS = {49152: "smollm", 50257: "gpt-2", 100352: "dbrx", 128256: "llama-bpe"}


def write_gguf(model, path, matrices="Q8_0", *, tensors_per_file=0, changes=None):
    """By default the matrices are in Q8_0, the most exact of the forms that people usually run.

    With `matrices=None` the file has only metadata. `changes` replace values of that, and None
    removes one. Return the path of the first file.
    """
    folder = models.checkpoint(model).folder
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=tensors_per_file)
    writer.add_type(gguf.GGUFType.MODEL)
    gguf.Metadata.load(model_path=folder, model_name="model").set_gguf_meta_model(writer)
    writer.add_context_length(config.get("max_position_embeddings") or config["n_positions"])
    if (folder / "tokenizer.model").exists():
        _add_sentencepiece(writer, folder)
    else:
        _add_byte_level(writer, folder, config, models.reference_tokenizer(model))
    if matrices:
        _add_llama(writer, folder, config, matrices)
    for key, value in (changes or {}).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def _add_byte_level(writer, folder, config, tokenizer):
    added, known = tokenizer.added_tokens_decoder, len(tokenizer)
    tokens, types = tokenizer.convert_ids_to_tokens(list(range(known))), []
    for token_id, token in enumerate(tokens):
        if token_id not in added:
            types.append(TokenType.NORMAL)
        elif added[token_id].special or (token.startswith("<|") and token.endswith("|>")):
            types.append(TokenType.CONTROL)
        else:
            types.append(TokenType.USER_DEFINED)
    padding = range(known, config.get("vocab_size", known))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_PRE_TOKENIZERS.get(known, "gpt-2"))
    writer.add_token_list(tokens + [f"[PAD{token_id}]" for token_id in padding])
    writer.add_token_types(types + [TokenType.UNUSED] * len(padding))
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _add_sentencepiece(writer, folder):
    pieces = SentencePieceProcessor(str(folder / "tokenizer.model"))
    ids = range(pieces.vocab_size())

    def type_of(token_id):
        if pieces.is_unknown(token_id):
            return TokenType.UNKNOWN
        if pieces.is_control(token_id):
            return TokenType.CONTROL
        return TokenType.BYTE if pieces.is_byte(token_id) else TokenType.NORMAL

    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_list(list(map(pieces.id_to_piece, ids)))
    writer.add_token_scores(list(map(pieces.get_score, ids)))
    writer.add_token_types(list(map(type_of, ids)))
    gguf.SpecialVocab(folder, n_vocab=len(ids)).add_to_gguf(writer, quiet=True)


def _add_llama(writer, folder, config, matrices):
    from safetensors.torch import load_file

    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbours, and transformers a head's two halves.
            tensor = tensor.unflatten(0, (-1, 2, half_head)).transpose(1, 2).flatten(0, 2)
        form = gguf.GGMLQuantizationType[matrices if tensor.ndim == 2 else "F32"]
        values = gguf.quantize(tensor.float().numpy(), form)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values, raw_dtype=form)
