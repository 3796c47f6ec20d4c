"""A vision model's processor, which says what tokens an image becomes and prepares its pixels."""

import inspect
import json
import re
import textwrap
from pathlib import Path
from typing import Any

import PIL.Image

from corral.errors import SetupError, first_line
from corral.model.checkpoint import Checkpoint

_OWN_FILES = ("preprocessor_config.json", "processor_config.json")
_TOKENIZER_FILES = ("config.json", "special_tokens_map.json", "tokenizer_config.json")
_FILES_THAT_NAME_THE_CLASS = (*reversed(_OWN_FILES), "tokenizer_config.json", "config.json")
# These change only the values of the pixels, on which nearly all of a processor's time goes.
_ANY_PIXELS = {"do_rescale": False, "do_normalize": False, "resample": PIL.Image.Resampling.NEAREST}


def processor_files(checkpoint: Checkpoint) -> dict[str, str]:
    """Return what `load_processor` reads beside tokenizer.json, or nothing if the model cannot see.

    A processor that is the checkpoint's own code does not count, because gateways run none.
    """
    for_images, whole = map(checkpoint.read_json, _OWN_FILES)
    if (
        not checkpoint.read_json("config.json").get("vision_config")
        or not (for_images or whole.get("image_processor"))
        or any(each.get("auto_map") for each in (for_images, whole))
    ):
        return {}
    names = filter(checkpoint.has, (*_OWN_FILES, *_TOKENIZER_FILES))
    return {name: (checkpoint.folder / name).read_text("utf-8") for name in names}


def load_processor(folder: Path) -> Any:
    """Return a checkpoint's processor without its parts for video and audio.

    Those need packages, such as torchvision, that images do not.
    """
    import transformers  # Slow to import.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    own_code: dict[str, Any] = {"trust_remote_code": False}
    try:
        stock = _processor_class(folder)
        stated, _ = stock.get_processor_dict(folder)
        accepted = inspect.signature(stock.__init__).parameters
        arguments = {name: value for name, value in stated.items() if name in accepted}
        arguments |= dict.fromkeys(stock.get_attributes())
        arguments["image_processor"] = AutoImageProcessor.from_pretrained(folder, **own_code)
        arguments["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder, **own_code)
        lenient = {"check_argument_for_proper_class": lambda self, name, argument: None}
        processor = type(stock.__name__, (stock,), lenient)(**arguments)
    except Exception as error:  # Each processor has checks of its own.
        raise SetupError(f"its processor cannot be loaded: {_cause(error)}") from error
    try:
        expand(processor, sample_image())
    except Exception as error:
        raise SetupError(
            f"its {stock.__name__} does not say which tokens stand for an image ({_cause(error)})"
        ) from error
    return processor


def sample_image() -> PIL.Image.Image:
    """Return a picture to try a processor with. It is flat, so that it has few tiles."""
    return PIL.Image.new("RGB", (224, 56))


def expand(processor: Any, image: Any, **options: Any) -> str:
    """Return the text that stands in a prompt in place of an image's placeholder."""
    inputs = processor(
        text=[processor.image_token],
        images=[image],
        return_text_replacement_offsets=True,
        **options,
    )
    return str(inputs["text_replacement_offsets"][0][0]["replacement"])


def expand_size(processor: Any, size: tuple[int, int]) -> str:
    """Return the text for any image of this size, with as little work on pixels as can be."""
    blank = PIL.Image.new("RGB", size)
    try:
        return expand(processor, blank, **_ANY_PIXELS)
    except Exception:  # A processor need not take these options.
        return expand(processor, blank)


def _processor_class(folder: Path) -> Any:
    """Return the class that the files name, or else the architecture's, as `AutoProcessor` does."""
    from transformers import AutoConfig
    from transformers.models.auto import processing_auto

    for name in _FILES_THAT_NAME_THE_CLASS:
        path = folder / name
        stated = json.loads(path.read_bytes()) if path.exists() else {}
        if named := stated.get("processor_class"):
            if found := processing_auto.processor_class_from_name(named):
                return found
            break
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return processing_auto.PROCESSOR_MAPPING[type(config)]


def _cause(error: Exception) -> str:
    if packages := re.findall(
        r"(?:requires the|optional dependencies:) (\w+)(?: library|[.,])", str(error)
    ):
        return f"it needs {' and '.join(dict.fromkeys(packages))}, which is not installed"
    return textwrap.shorten(first_line(error), 200, placeholder="").rstrip(".")
