"""Embeddings and rerankers' scores by sentence-transformers, batched across requests."""

import asyncio
import copy
import itertools
import logging
from collections.abc import AsyncIterator
from typing import Any

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.config import is_classifier
from corral.protocol.features import STANDARD_FEATURES
from corral.protocol.profile import Profile
from corral.protocol.wire import Load, Output, Submit
from corral.settings import WorkerSettings
from corral.workers.engines.base import choose_context, embedding_output
from corral.workers.engines.device import choose_device, choose_embedding_dtype, use_device
from corral.workers.engines.hf.models.checks import check_pooler
from corral.workers.engines.hf.models.quantization import prepare_quantization, stated_quantization
from corral.workers.engines.hf.options import Options
from corral.workers.engines.hf.thread import TensorThread
from corral.workers.engines.hub_kernels import STOCK_IMPLEMENTATIONS
from corral.workers.queue import FairQueue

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
        self._settings = settings
        self._trust = settings.profile.trust_remote_code
        self._reranks = profile.kind == "rerank"
        self._options = Options.parse(
            settings.engine.engine_arg,
            only=("max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization"),
        )
        self.context_length = choose_context(profile, settings.engine.max_context)
        self.vocab_size = self.cache_tokens = 0
        self.load = Load()
        self._thread = TensorThread(settings.engine.threads)
        self._waiting = FairQueue[Submit]()
        self._cancelled: list[Output] = []
        self._has_work = asyncio.Event()

    def check(self) -> None:
        self._read_config()

    async def start(self) -> None:
        self._model = await self._thread.run(self._load)
        self.vocab_size = self._model[0].auto_model.get_input_embeddings().num_embeddings

    def close(self) -> None:
        """Do nothing: this engine holds nothing outside the process."""

    def submit(self, submit: Submit) -> None:
        self._waiting.add(submit.id, submit.tenant, submit)
        self._has_work.set()

    def cancel(self, submit_id: int) -> None:
        if self._waiting.remove(submit_id):
            self._cancelled.append(Output(submit_id, finish="cancelled"))

    async def steps(self) -> AsyncIterator[list[Output]]:
        while True:
            if not (self._waiting or self._cancelled):
                self._has_work.clear()
                await self._has_work.wait()
            batch = self._take_batch()
            self.load = Load(len(batch), len(self._waiting))
            outputs = await self._thread.run(self._compute, batch) if batch else []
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
        room = max((self._options.max_num_batched_tokens or 4096) // longest, 1)
        alike = (s for s in self._waiting if shortest <= len(s.prompt_ids) <= longest)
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
        checkpoint.fetch_weights()
        log.info("Loading %s on %s", checkpoint.model, device)
        try:
            missing = self._missing_weights(checked)
            model: Any = (CrossEncoder if self._reranks else SentenceTransformer)(
                str(checkpoint.folder),
                device=str(device),
                trust_remote_code=self._trust,
                config_kwargs=overrides,
                model_kwargs={
                    "dtype": choose_embedding_dtype(engine.dtype, device, checked.dtype),
                    **_NO_FOREIGN_CODE,
                },
            ).eval()
        except Exception as error:  # Each kind of module fails in its own way.
            raise checkpoint.explain_load_failure("weights", error) from error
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
        """Return the weights that a classifier lacks, which sentence-transformers does not tell."""
        if not (self._reranks and is_classifier(self._checkpoint.read_json("config.json"))):
            return set()
        _, report = AutoModelForSequenceClassification.from_pretrained(
            self._checkpoint.folder,
            config=copy.deepcopy(config),
            trust_remote_code=self._trust,
            device_map="meta",
            output_loading_info=True,
            **_NO_FOREIGN_CODE,
        )
        return set(report["missing_keys"])

    @torch.inference_mode()
    def _compute(self, batch: list[Submit]) -> list[Output]:
        rows = [torch.tensor(submit.prompt_ids, device=self._model.device) for submit in batch]
        features = {
            "input_ids": pad_sequence(rows, batch_first=True, padding_value=self._padding),
            "attention_mask": pad_sequence(list(map(torch.ones_like, rows)), batch_first=True),
        }
        if self._reranks and "token_type_ids" in self._model.tokenizer.model_input_names:
            mask = features["attention_mask"]
            starts = mask.new_tensor([[submit.second_segment] for submit in batch])
            features["token_type_ids"] = (mask.cumsum(1) > starts).long()
        vectors = self._model(features)["scores" if self._reranks else "sentence_embedding"].cpu()
        return [
            embedding_output(submit.id, vector)
            for submit, vector in zip(batch, vectors, strict=True)
        ]
