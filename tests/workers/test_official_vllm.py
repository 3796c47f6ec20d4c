"""The official vLLM that users get has only a GPU's kernels.

So its Python code is run on the kernels of the CPU build, and what that cannot reach is read.
"""

import ast
import functools
import sys
import zipfile
from array import array
from pathlib import Path

import msgspec
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from corral.model.adapters import open_adapter
from corral.model.weights import fetch_weights
from corral.protocol.wire import BAN, Cutoffs, Output, Sampling, Submit, TokenRules
from corral.workers.engines.vllm.grammar import RequestGrammar
from corral.workers.engines.vllm.steering import MAX_LOGIT_BIAS, MAX_STOP_IDS, needs_steering
from harness.adapters import make_adapter, rename_layers
from harness.processes import Process, call
from harness.programs import ROOT, VLLM_CPU_ENV, program
from tests.support import models
from tests.support.encoders import make_network
from tests.support.hf_engine import generate, regex_grammar, tokens

pytestmark = pytest.mark.slow

OFFICIAL = "0.36.0"
RUNNER = "vllm.v1.worker.gpu.sample.logits_processor"
# The fields and methods that we use, by their class. A method has the keywords that we pass.
USED = {
    "vllm.sampling_params.SamplingParams": """temperature top_k top_p min_p repetition_penalty
        presence_penalty frequency_penalty logit_bias max_tokens stop_token_ids logprobs
        prompt_logprobs ignore_eos detokenize output_kind extra_args min_tokens
        all_stop_token_ids""",
    "vllm.sampling_params.StructuredOutputsParams": "grammar",
    "vllm.sampling_params.RequestOutputKind": "DELTA",
    "vllm.pooling_params.PoolingParams": "task use_activation extra_kwargs",
    "vllm.multimodal.inputs.PlaceholderRange": "offset length is_embed get_num_embeds",
    "vllm.multimodal.cache.base.MultiModalCache": "get_item_size",
    "vllm.inputs.engine.MultiModalInput": "prompt_token_ids mm_kwargs mm_hashes mm_placeholders",
    "vllm.renderers.base.BaseRenderer": "render_cmpl_async(skip_mm_cache)",
    "vllm.config.multimodal.MultiModalConfig": "get_limit_per_prompt",
    "vllm.outputs.RequestOutput": "num_cached_tokens prompt_logprobs outputs",
    "vllm.outputs.CompletionOutput": "finish_reason stop_reason token_ids logprobs",
    "vllm.outputs.PoolingRequestOutput": "finished outputs",
    "vllm.outputs.PoolingOutput": "data",
    "vllm.v1.engine.async_llm.AsyncLLM": """from_vllm_config(disable_log_stats) generate(priority)
        from_vllm_config(usage_context) encode errored shutdown model_config vllm_config
        generate(lora_request) add_lora remove_lora collective_rpc(args) renderer""",
    "vllm.engine.arg_utils.AsyncEngineArgs": "add_cli_args",
    "vllm.engine.arg_utils.EngineArgs": """from_cli_args create_engine_config(usage_context) model
        runner dtype max_model_len max_logprobs generation_config trust_remote_code
        disable_log_stats scheduling_policy enable_lora max_loras max_lora_rank max_cpu_loras
        worker_extension_cls limit_mm_per_prompt mm_processor_cache_gb
        pooler_config hf_overrides""",
    "vllm.config.vllm.VllmConfig": """cache_config model_config scheduler_config speculative_config
        lora_config""",
    "vllm.config.lora.LoRAConfig": "max_loras max_lora_rank lora_dtype",
    "vllm.lora.request.LoRARequest": "lora_name lora_int_id lora_path",
    "vllm.lora.peft_helper.PEFTHelper": "r lora_alpha use_rslora rank_pattern alpha_pattern",
    "vllm.lora.model_manager.LoRAModelManager": "modules packed_modules",
    "vllm.lora.layers.base_linear.BaseLinearLayerWithLoRA": "base_layer",
    "vllm.model_executor.layers.linear.LinearBase": "input_size output_size tp_size",
    "vllm.model_executor.layers.linear.MergedColumnParallelLinear": "output_sizes",
    "vllm.model_executor.models.utils.WeightsMapper": "get_rename_mapper",
    "vllm.platforms.interface.Platform": "is_cpu",
    "vllm.v1.worker.gpu_worker.Worker": "get_model",
    "vllm.config.scheduler.SchedulerConfig": "max_num_seqs scheduler_cls get_scheduler_cls",
    "vllm.usage.usage_lib.UsageContext": "OPENAI_API_SERVER",
    "vllm.v1.core.sched.scheduler.Scheduler": """__init__(vllm_config) add_request(request)
        __init__(structured_output_manager)""",
    "vllm.v1.request.Request": "sampling_params status stop_reason structured_output_request",
    "vllm.v1.request.RequestStatus": "WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR",
    "vllm.v1.structured_output.request.StructuredOutputRequest": "params grammar reasoning_ended",
    "vllm.config.cache.CacheConfig": "num_gpu_blocks block_size",
    "vllm.config.model.ModelConfig": """logits_processors get_vocab_size max_model_len
        hf_config multimodal_config supports_multimodal_inputs""",
    f"{RUNNER}.interface.LogitsContext": """idx_mapping_np seq_lens_upper_bound_np
        expanded_idx_mapping expanded_local_pos input_ids pos""",
    f"{RUNNER}.interface.LogitsProcRequestState": "all_token_ids",
    f"{RUNNER}.interface.LogitsProcessor": "add_request apply",
}


@pytest.fixture(scope="module")
def official_wheel():
    folder = Path(sys.prefix) / f"vllm-{OFFICIAL}"
    if not list(folder.glob("*.whl")):
        options = ["--no-deps", "--only-binary=:all:", "--platform=manylinux_2_28_x86_64"]
        call(sys.executable, "-m", "pip", "download", *options, f"vllm=={OFFICIAL}", "-d", folder)
    return zipfile.ZipFile(next(folder.glob("*.whl")))


@pytest.fixture(scope="module")
def parse(official_wheel):
    """A function from a module's name to its syntax tree in the official wheel."""
    wheel = official_wheel

    @functools.cache
    def parse(module):
        path = module.replace(".", "/")
        is_file = f"{path}.py" in wheel.namelist()
        return ast.parse(wheel.read(f"{path}.py" if is_file else f"{path}/__init__.py"))

    return parse


def official_source(wheel):
    """A folder with the official Python code, and the CPU build's kernels."""
    folder = Path(sys.prefix) / f"vllm-{OFFICIAL}/source"
    if not (folder / "complete").exists():
        names = [name for name in wheel.namelist() if name.startswith("vllm/")]
        wheel.extractall(folder, [name for name in names if name.endswith((".py", ".json"))])
        for kernels in Path(sys.prefix).glob("vllm/lib/*/site-packages/vllm/*.so"):
            (folder / "vllm" / kernels.name).unlink(missing_ok=True)
            (folder / "vllm" / kernels.name).symlink_to(kernels)
        (folder / "complete").touch()
    return folder


def run_officially(wheel, folder, jobs):
    """Each job's outputs, as `tests/support/official_vllm.py` saves them."""
    python = program("python", Path(sys.prefix) / "vllm/bin")
    given, wanted = folder / "jobs.json", folder / "outputs.json"
    given.write_bytes(msgspec.json.encode(jobs))
    env = VLLM_CPU_ENV | {
        "PYTHONPATH": f"{official_source(wheel)}:{ROOT}",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_TARGET_DEVICE": "cpu",
    }
    arguments = ["-m", "tests.support.official_vllm", given, wanted]
    with Process(*arguments, program=[python], env=env) as process:
        assert process.popen.wait(500) == 0, process.output
    results = msgspec.json.decode(wanted.read_bytes())
    assert results["version"] == OFFICIAL
    return results | {name: msgspec.convert(results[name], list[list[Output]]) for name in jobs}


def generation_submits(adapter):
    prompt, stop = [300, 301, 302, 300, 301, 77], frozenset([2])
    greedy, few = Sampling(temperature=0), dict.fromkeys(range(300, 304), 30.0)
    rules = TokenRules(no_repeat_ngram_size=2, begin_suppress_tokens=[300])
    kinds = [
        {"logprobs": 2, "score_from": 1},
        {"max_tokens": 0, "score_from": 3, "score_next": [5, 6]},
        {"sampling": Sampling(temperature=0.8, top_k=1, top_p=0.9, min_p=0.1)},
        {"sampling": Sampling(seed=1, top_p=0.9, cutoffs=Cutoffs(typical_p=0.5))},
        {"sampling": Sampling(temperature=0, frequency_penalty=2, logit_bias=few)},
        {"sampling": Sampling(seed=2, presence_penalty=1, logit_bias=few), "resume_ids": [300]},
        {"sampling": Sampling(temperature=0, logit_bias=few | {301: BAN}, repetition_penalty=1.2)},
        {"sampling": Sampling(temperature=0, logit_bias=few, rules=rules)},
        {"sampling": Sampling(temperature=0, logit_bias=dict.fromkeys(range(3, 3000), -100.0))},
        {"sampling": Sampling(temperature=0, logit_bias={2: 50.0}, min_tokens=3)},
        {"grammar": regex_grammar("(one|two) [a-z]{3}"), "logprobs": 0},
        {
            "sampling": Sampling(temperature=0, logit_bias={900: 50.0}, min_tokens=2),
            "stop_ids": frozenset(range(700, 901)),
        },
        {"adapter": adapter, "logprobs": 0, "cache_salt": "tuned", "tenant": "ann"},
        {"prompt_ids": prompt * 60, "logprobs": 0},  # Past the length before YaRN.
    ]
    usual = {"prompt_ids": prompt, "max_tokens": 8, "stop_ids": stop, "sampling": greedy}
    return [Submit(id=number, **usual | kind) for number, kind in enumerate(kinds)]


def summary(outputs):
    scored = [each for output in outputs for each in (*output.prompt_logprobs, *output.logprobs)]
    return tokens(outputs), outputs[-1].finish, [logprob.value for logprob in scored]


def test_requests_of_every_kind_get_the_right_results_from_its_own_code(official_wheel, tmp_path):
    rope = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}
    sizes = {"vocab_size": 8000, "hidden_size": 128, "initializer_range": 0.1}
    llama = models.make_offline(tmp_path / "llama", "llama", rope_parameters=rope, **sizes)
    tuned = make_adapter(tmp_path / "tuned", llama, rank_pattern={"k_proj": 4}, use_rslora=True)
    rename_layers(tuned, "model.layers.", "model.language_model.layers.")
    submits = generation_submits(open_adapter("tuned", str(tuned))[0])
    embedder = make_network(tmp_path / "embedder")
    reranker = models.checkpoint(models.RERANKER).folder
    pair, words = ("Why are flamingos pink?", "They eat shrimp."), models.tokenizer_of(reranker)
    ids, second = words.pair_format.join(*map(words.encode, pair))
    text = models.reference_tokenizer(embedder).encode("A list")
    fetch_weights(models.checkpoint(models.RERANKER))
    jobs = {
        "llama": {
            "folder": str(llama),
            "submits": submits,
            "enable_lora": True,
            "max_context": 512,
        },
        "embedder": {"folder": str(embedder), "submits": [Submit(text, 0)]},
        "reranker": {"folder": str(reranker), "submits": [Submit(ids, 0, second_segment=second)]},
    }
    results = run_officially(official_wheel, tmp_path, jobs)

    # Other tests hold the HF engine to transformers and peft.
    for found, expected in zip(results["llama"], generate(llama, submits)[0], strict=True):
        *answer, logprobs = summary(expected)
        assert summary(found) == (*answer, pytest.approx(logprobs, abs=2e-3)), found
    assert {outputs[0].queue_seconds for outputs in results["llama"]} == {None}
    vector, logit = (array("f", results[name][0][0].embedding) for name in ("embedder", "reranker"))
    assert vector == pytest.approx(SentenceTransformer(str(embedder)).encode("A list"), abs=1e-4)
    assert logit == pytest.approx(CrossEncoder(str(reranker)).predict([pair]), abs=1e-3)
    assert results["after drafts"] == [1, 4, 5, 6]


def names_defined(statements):
    """The names that these statements bind, with `function(parameter)` for each parameter."""
    for node in statements:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                yield node.name
                yield from (f"{node.name}({a.arg})" for a in node.args.args + node.args.kwonlyargs)
            case ast.ClassDef():
                yield node.name
            case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
                yield name
            case ast.ImportFrom():
                yield from (alias.asname or alias.name for alias in node.names)
            case ast.If():
                yield from names_defined(node.body + node.orelse)


def members(parse, path):
    """What a class defines in its body, and what its methods set on `self`."""
    module, _, name = path.rpartition(".")
    (definition,) = (n for n in parse(module).body if getattr(n, "name", None) == name)
    found = set(names_defined(definition.body))
    for node in ast.walk(definition):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                found.add(node.attr)
    return found


def test_every_name_that_we_import_is_defined_in_its_module(parse):
    # The legacy processor is loaded only by releases that still have the legacy runner.
    ours = set(ROOT.glob("workers/engines/vllm/*.py")) - set(ROOT.glob("workers/*/*/legacy_*.py"))
    imported = [
        (node.module, alias.name)
        for path in ours
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "vllm"
        for alias in node.names
    ]
    assert len(imported) > 8
    assert [it for it in imported if it[1] not in names_defined(parse(it[0]).body)] == []


@pytest.mark.parametrize("path", USED)
def test_every_member_that_we_use_belongs_to_its_class(parse, path):
    assert set(USED[path].split()) - members(parse, path) == set()


def test_every_limit_of_the_model_runners_sampler_is_known(parse):
    """Past one of them, the runner raises and the engine ends."""
    limits = {
        node.targets[0].id: node.value.value
        for module in ("logit_bias", "logprob", "penalties", "prompt_logprob", "sampler", "states")
        for node in parse(f"vllm.v1.worker.gpu.sample.{module}").body
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "").startswith("MAX")
    }
    assert limits == {
        "MAX_NUM_LOGIT_BIAS_TOKENS": MAX_LOGIT_BIAS,
        "MAX_NUM_ALLOWED_TOKEN_IDS": 1024,
        "MAX_NUM_STOP_TOKEN_IDS": MAX_STOP_IDS,
    }
    passed = USED["vllm.sampling_params.SamplingParams"].split()
    assert not {"allowed_token_ids", "bad_words", "logprob_token_ids"} & {*passed}

    def steered(entries):
        bias = dict.fromkeys(range(entries), 1.0)
        return needs_steering(Submit([1], 1, sampling=Sampling(logit_bias=bias)))

    assert steered(MAX_LOGIT_BIAS + 1) and not steered(MAX_LOGIT_BIAS)
    stop_ids = frozenset(range(MAX_STOP_IDS + 1))
    assert needs_steering(Submit([1], 1, stop_ids=stop_ids, sampling=Sampling(min_tokens=1)))


def test_adapters_are_found_and_named_as_we_expect(parse):
    assert "self.model.lora_manager = self" in ast.unparse(parse("vllm.lora.model_manager"))
    assert "Literal[1, 8, 16, 32, 64, 128, 256, 320, 512]" in ast.unparse(parse("vllm.config.lora"))
    defined = names_defined(parse("vllm.lora.utils").body)
    parameters = [name for name in defined if name.startswith("parse_fine_tuned_lora_name(")]
    assert [name.partition("(")[2] for name in parameters[:2]] == ["name)", "weights_mapper)"]


def test_our_grammar_has_all_that_vllm_calls_on_one(parse):
    called = {
        node.attr
        for module in ("vllm.v1.structured_output", "vllm.v1.core.sched.scheduler")
        for node in ast.walk(parse(module))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).split(".")[-1] == "grammar"
    }
    # The last is called on a future of vLLM's own.
    assert called - set(dir(RequestGrammar)) == {"set_exception"} and "fill_bitmask" in called


def test_a_word_that_only_stands_nearby_is_no_member(parse):
    assert not {"data", "token_ids", "self"} & members(parse, "vllm.outputs.RequestOutput")
    assert "encode(output_kind)" not in members(parse, "vllm.v1.engine.async_llm.AsyncLLM")


def test_all_extras_resolve_with_the_official_vllm(tmp_path):
    (tmp_path / "wanted.txt").write_text(f"{ROOT}[vllm,hf,ui,ray,redis,dev]\nvllm=={OFFICIAL}\n")
    resolve = [sys.executable, "-m", "uv", "pip", "compile", "wanted.txt"]
    resolved = call(*resolve, "--python-platform=x86_64-manylinux_2_34", cwd=tmp_path)
    assert f"vllm=={OFFICIAL}" in resolved
