import pytest

from tests.support import models
from tests.support.scripted import real_worker


@pytest.fixture(scope="package", params=["hf", "vllm"])
def engine(request):
    return request.param


@pytest.fixture(scope="package")
def api(engine, tmp_path_factory):
    """SmolLM2, whose tokenizer now names another EOS than its end of turn."""
    folder = tmp_path_factory.mktemp("smol")
    models.checkpoint(models.SMOL).fetch_weights()
    for path in models.checkpoint(models.SMOL).folder.iterdir():
        (folder / path.name).symlink_to(path)
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        models.edit_json(folder / name, eos_token="<|endoftext|>")
    models.edit_json(
        folder / "generation_config.json", eos_token_id=[0, 2] if engine == "hf" else [2, 0]
    )
    with real_worker(
        folder, "--max-context=1024", "--engine-arg=block_size=32", engine=engine
    ) as api:
        yield api


@pytest.fixture(scope="package")
def embedder(engine):
    with real_worker(models.MINILM, engine=engine) as api:
        yield api
