"""Built-in chat formats, for checkpoints that ship none, and the meaning of --chat-template."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from corral.errors import SetupError

# Each format's stops, besides the tokenizer's EOS. One that is a token of the model becomes a stop
# id; any other is looked for in the text.
FORMATS: dict[str, tuple[str, ...]] = {
    "alpaca": ("\n\n### Instruction:",),
    "chatml": ("<|im_end|>",),
    "llama-2": ("[INST]",),
    "llama-3": ("<|eot_id|>", "<|end_of_text|>"),
    "mistral": ("[INST]",),
    "vicuna": ("\nUSER:", " USER:"),
}


@dataclass(frozen=True)
class ChosenTemplate:
    """A chat template's source, where it came from, and the text that ends its turns."""

    source: str
    origin: str
    stops: tuple[str, ...] = ()


def choose_template(name_or_file: str) -> ChosenTemplate:
    """Return the built-in template of this name, or else the template in this file."""
    if name_or_file in FORMATS:
        source = (files("corral.model") / "templates" / f"{name_or_file}.jinja").read_text("utf-8")
        return ChosenTemplate(source, f"built-in {name_or_file}", FORMATS[name_or_file])
    path = Path(name_or_file).expanduser()
    try:
        return ChosenTemplate(path.read_text("utf-8-sig"), f"file {path.name}")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(
            f"--chat-template {name_or_file} is neither a readable UTF-8 file nor a built-in "
            f"template ({', '.join(FORMATS)})."
        ) from error
