"""LoRA adapters with random weights, and peft as the reference for what they answer."""

import contextlib

from harness.models import checkpoint


def make_adapter(folder, model, *, seed=0, rank=8, dtype="float32", strength=0.8, **config):
    """Save an adapter for all of a model's linear layers, strong enough to change its text.

    `config` goes to peft's LoraConfig. The model's weights are not read.
    """
    import accelerate
    import peft
    import transformers

    base = transformers.AutoConfig.from_pretrained(checkpoint(model).folder)
    with accelerate.init_empty_weights():
        outline = transformers.AutoModelForCausalLM.from_config(base, dtype=dtype)
    outline.name_or_path = str(model)
    defaults = {"r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear"}
    lora = peft.LoraConfig(**defaults | config)
    tuned, weights = peft.get_peft_model(outline, lora, autocast_adapter_dtype=False), {}
    transformers.set_seed(seed)
    for name, parameter in tuned.named_parameters():
        if parameter.requires_grad:
            values = parameter.new_empty(parameter.shape, device="cpu").float().normal_()
            weights[name] = (values * strength / values.shape[-1] ** 0.5).to(parameter.dtype)
    tuned.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
    return folder


@contextlib.contextmanager
def applied(model, folder):
    """A transformers model with a folder's adapter, if any, applied by peft within the block."""
    import peft

    if not folder:
        yield model
        return
    tuned = peft.PeftModel.from_pretrained(model, folder)
    try:
        yield tuned
    finally:
        tuned.unload()
        vars(model).pop("peft_config", None)


def rename_layers(folder, old, new):
    """Give an adapter the names that another class of the same model has for its layers."""
    from safetensors.torch import load_file, save_file

    path = folder / "adapter_model.safetensors"
    tensors = {name.replace(old, new): tensor for name, tensor in load_file(path).items()}
    path.unlink()
    save_file(tensors, path)
