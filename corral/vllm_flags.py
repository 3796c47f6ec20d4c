"""What to tell someone who uses one of vLLM's flags that Corral does not have."""

RENAMED = {
    "max_model_len": "max_context",
    "served_model_name": "name",
    "lora_modules": "lora",
    "ssl_certfile": "tls_cert",
    "ssl_keyfile": "tls_key",
    "max_logprobs": "max_top_logprobs",
}
"""vLLM's name for a setting, and ours. On the command line both work."""

WITH_SEVERAL_VALUES = ("--served-model-name", "--lora-modules")
"""vLLM takes a row of values after one of these."""

DTYPES = {"half": "float16", "float": "float32"}

ENGINE_ARGS = (
    "block_size",
    "cpu_offload_gb",
    "data_parallel_size",
    "distributed_executor_backend",
    "enable_chunked_prefill",
    "enable_expert_parallel",
    "enforce_eager",
    "gpu_memory_utilization",
    "hf_overrides",
    "kv_cache_dtype",
    "kv_cache_memory_bytes",
    "load_format",
    "max_cpu_loras",
    "max_lora_rank",
    "max_loras",
    "max_num_batched_tokens",
    "max_num_seqs",
    "pipeline_parallel_size",
    "quantization",
    "speculative_config",
    "tensor_parallel_size",
)
"""The usual ones of those that go to the engine."""

_FROM_TEMPLATE = "Corral learns how a model writes calls and reasoning from its chat template."
OTHERWISE = {
    "enable_auto_tool_choice": f"Leave it out: {_FROM_TEMPLATE}",
    "tool_call_parser": f"Leave it out: {_FROM_TEMPLATE}",
    "reasoning_parser": f"Leave it out: {_FROM_TEMPLATE}",
    "enable_prefix_caching": "Leave it out: the prefix cache is on.",
    "no_enable_prefix_caching": "Pass it as: --engine-arg enable_prefix_caching=false",
    "seed": "Leave it out: each request brings its own seed.",
    "disable_log_requests": "Leave it out: Corral logs one line for a request, without its text.",
    "generation_config": "Leave it out: a model's own sampling defaults always apply.",
    "runner": "Leave it out: Corral sees from a model's files whether it generates or embeds.",
    "download_dir": "Set the variable HF_HUB_CACHE instead.",
    "hf_token": "Set the variable HF_TOKEN instead.",
    "allowed_origins": "Corral calls it --cors-origin, or cors_origin in a file.",
}
"""Advice on the flags that have no counterpart in Corral."""
