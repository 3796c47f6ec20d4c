"""Prepares the options that a person has typed for `/v1/choose`."""


def with_spaces(prompt: str, options: list[str]) -> list[str]:
    """Put a space before each option, unless it or the prompt's end has one."""
    return [
        option if prompt[-1:].isspace() or option[:1].isspace() else f" {option}"
        for option in options
    ]
