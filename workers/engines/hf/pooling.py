"""Embeddings and rerankers' scores by sentence-transformers, batched across requests."""

import asyncio
import copy
import itertools
import logging
import time
from collections.abc import AsyncIterator
from typing import Any, Literal

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.config import is_causal_lm, is_classifier
from corral.model.sentence_config import read_modules
from corral.model.weights import fetch_weights
from corral.protocol.features import STANDARD_FEATURES
from corral.protocol.profile import Profile
from corral.protocol.wire import Load, Output, Submit
from corral.settings import WorkerSettings
from corral.workers.engines.base import choose_context, embedding_output
from corral.workers.engines.device import choose_device, choose_embedding_dtype, use_device
from corral.workers.engines.hf.models.checks import check_pooler
from corral.workers.engines.hf.models.quantization import prepare_quantization, stated_quantization
from corral.workers.engines.hf.options import HfOptions
from corral.workers.engines.hf.pooling_trial import problem_in_trial, tasks_of
from corral.workers.engines.hf.thread import TensorThread
from corral.workers.engines.hub_kernels import STOCK_IMPLEMENTATIONS
from corral.workers.fair_queue import FairQueue

log = logging.getLogger(__name__)

# These override what a checkpoint's own files pass to transformers.
_NO_FOREIGN_CODE: dict[str, Any] = {
    "use_kernels": False,
    "weights_only": True,
    **STOCK_IMPLEMENTATIONS,
}


class PoolingEngine:
    """The engine that runs an embedding model or a reranker with sentence-transformers."""

    name = "hf"
    features = STANDARD_FEATURES
    is_full = False  # No input keeps its slot for more than a step.

    def __init__(self, checkpoint: Checkpoint, profile: Profile, settings: WorkerSettings) -> None:
        self._checkpoint = checkpoint
        self._profile = profile
        self._settings = settings
        self._trust = settings.profile.trust_remote_code
        self._reranks = profile.kind == "rerank"
        self._options = HfOptions.parse(
            settings.engine.engine_arg,
            only=("max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization"),
        )
        self.context_length = choose_context(profile, settings.engine.max_context)
        self.vocab_size = self.cache_tokens = 0
        self.load = Load()
        # A convolution would reach into the padding.
        self._may_pad = all(module.name != "CNN" for module in read_modules(checkpoint))
        self._thread = TensorThread(settings.engine.threads)
        self._waiting = FairQueue[Submit]()
        self._arrivals: dict[int, float] = {}
        self._cancelled: list[Output] = []
        self._has_work = asyncio.Event()

    def check(self) -> None:
        self._read_config()

    async def start(self) -> None:
        self._model = await self._thread.run(self._load)
        await self._thread.run(self._try_out)
        self.vocab_size = self._model[0].auto_model.get_input_embeddings().num_embeddings

    def close(self) -> None:
        """Do nothing: this engine holds nothing outside the process."""

    def submit(self, submit: Submit) -> None:
        self._waiting.add(submit.id, submit.tenant, submit)
        self._arrivals[submit.id] = time.monotonic()
        self._has_work.set()

    def cancel(self, submit_id: int) -> None:
        if self._waiting.remove(submit_id):
            del self._arrivals[submit_id]
            self._cancelled.append(Output(submit_id, finish="cancelled"))

    async def steps(self) -> AsyncIterator[list[Output]]:
        while True:
            if not (self._waiting or self._cancelled):
                self._has_work.clear()
                await self._has_work.wait()
            batch = self._take_batch()
            self.load = Load(len(batch), len(self._waiting))
            started = time.monotonic()
            outputs = await self._thread.run(self._compute, batch) if batch else []
            for output in outputs:
                output.queue_seconds = started - self._arrivals.pop(output.id)
            self.load = Load(0, len(self._waiting))
            outputs, self._cancelled = outputs + self._cancelled, []
            yield outputs

    def _take_batch(self) -> list[Submit]:
        """Take the next input and others of about its length, so that little is padding."""
        if not self._waiting:
            return []
        first = self._waiting.pop()
        length = len(first.prompt_ids)
        shortest, longest = length // 2 - 8, length * 3 // 2 + 8
        if not self._may_pad:
            shortest = longest = length
        room = max((self._options.max_num_batched_tokens or 4096) // longest, 1)

        def is_alike(other: Submit) -> bool:
            # The library takes one prompt and one task for a whole batch.
            same_purpose = (other.prompt_length, other.task) == (first.prompt_length, first.task)
            return same_purpose and shortest <= len(other.prompt_ids) <= longest

        alike = filter(is_alike, self._waiting)
        others = list(itertools.islice(alike, min(room, self._options.max_num_seqs or 64) - 1))
        for submit in others:
            self._waiting.remove(submit.id)
        return [first, *others]

    def _read_config(self) -> Any:
        """Return the model's config. Refuse a model that cannot be loaded on this device."""
        config = check_pooler(self._checkpoint, self._settings.profile)
        device = choose_device(self._settings.engine.device)
        prepare_quantization(self._checkpoint, config, device, trust_remote_code=self._trust)
        return config

    def _load(self) -> Any:
        checkpoint, engine = self._checkpoint, self._settings.engine
        device = choose_device(engine.device)
        use_device(device)
        checked = self._read_config()
        overrides: dict[str, Any] = dict(STOCK_IMPLEMENTATIONS)
        if quantization := stated_quantization(checked):
            overrides["quantization_config"] = quantization
        fetch_weights(checkpoint)
        log.info("Loading %s on %s", checkpoint.model, device)
        with checkpoint.explaining_failures("weights"):
            missing = self._missing_weights(checked)
            model: Any = (CrossEncoder if self._reranks else SentenceTransformer)(
                str(checkpoint.folder),
                trust_remote_code=self._trust,
                config_kwargs=overrides,
                model_kwargs={
                    "dtype": choose_embedding_dtype(engine.dtype, device, checked.dtype),
                    # With `device`, all weights would pass through main memory first.
                    "device_map": {"": device},
                    **_NO_FOREIGN_CODE,
                },
            ).eval()
        if missing:  # transformers fills them with random numbers.
            raise SetupError(
                f"{checkpoint.model} lacks {len(missing)} weights of a reranker, such as "
                f"{min(missing)}. Check that it was saved with its trained head."
            )
        # A decoder's score is read at the last token that is not its config's padding.
        config = model[0].auto_model.config.get_text_config()
        if self._reranks and getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = model.tokenizer.pad_token_id or model.tokenizer.eos_token_id or 0
        self._padding = config.pad_token_id if self._reranks else 0
        return model

    def _missing_weights(self, config: Any) -> set[str]:
        """Return the weights that a reranker lacks, which sentence-transformers does not tell."""
        stated = self._checkpoint.read_json("config.json")
        # Modules of its own may score in place of a head.
        has_head = is_causal_lm(stated) or is_classifier(stated)
        if not (self._reranks and (has_head or not self._checkpoint.has("modules.json"))):
            return set()
        loader: Any = AutoModelForSequenceClassification
        if is_causal_lm(stated):
            loader = AutoModelForCausalLM
        _, report = loader.from_pretrained(
            self._checkpoint.folder,
            config=copy.deepcopy(config),
            trust_remote_code=self._trust,
            device_map="meta",
            output_loading_info=True,
            **_NO_FOREIGN_CODE,
        )
        return set(report["missing_keys"])

    def _try_out(self) -> None:
        self._tasks = tasks_of(self._model, self._profile)
        if problem := problem_in_trial(self._model, self._profile, self._tasks, self._results):
            raise SetupError(f"Corral cannot serve {self._checkpoint.model}: {problem}.")

    def _compute(self, batch: list[Submit]) -> list[Output]:
        if batch[0].task not in (None, *self._tasks):
            problem = f"This model embeds no {batch[0].task} as such. Leave out input_type."
            return [Output(submit.id, finish="invalid", error=problem) for submit in batch]
        return [
            embedding_output(submit.id, vector)
            for submit, vector in zip(batch, self._results(batch), strict=True)
        ]

    @torch.inference_mode()
    def _results(self, batch: list[Submit]) -> Tensor:
        """Return a vector or a logit for each input. All have one prompt and one task."""
        model, first = self._model, batch[0]
        scores_next_token = getattr(model[0], "module_output_name", None) == "causal_logits"
        side: Literal["left", "right"] = "left" if scores_next_token else "right"
        rows = [torch.tensor(submit.prompt_ids, device=model.device) for submit in batch]
        mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side=side)
        features: dict[str, Any] = {
            "input_ids": pad_sequence(rows, True, self._padding, side),
            "attention_mask": mask,
            "modality": "message" if self._profile.encoder.message_format else "text",
        }
        if scores_next_token:
            features |= {"position_ids": (mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": 1}
        elif self._reranks and "token_type_ids" in model.tokenizer.model_input_names:
            starts = mask.new_tensor([[submit.second_segment] for submit in batch])
            features["token_type_ids"] = (mask.cumsum(1) > starts).long()
        if first.prompt_length:
            features["prompt_length"] = first.prompt_length
        outputs = model(features, **({"task": first.task} if first.task else {}))
        results: Tensor = outputs["scores" if self._reranks else "sentence_embedding"]
        return results.reshape(len(batch), -1).cpu()
