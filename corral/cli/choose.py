"""`corral choose`: how likely a model finds each option."""

from json import dumps
from typing import Annotated

import typer

from corral.cli.flags import DEFAULT_URL, ApiKey, GatewayUrl


def choose(
    prompt: Annotated[str, typer.Argument(help="The text that the options continue.")],
    options: Annotated[
        list[str], typer.Argument(help="A space goes before each, unless there is one.")
    ],
    chat: Annotated[
        bool,
        typer.Option("--chat", help="PROMPT is a user's message, and each option a whole answer."),
    ] = False,
    min_coverage: Annotated[
        float, typer.Option(min=0, max=1, help="Below it, choose nothing and exit 1.")
    ] = 0,
    url: GatewayUrl = DEFAULT_URL,
    api_key: ApiKey = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that is served.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the gateway's reply.")] = False,
) -> None:
    """Score whole options, and show how much of the model's probability they cover."""
    from corral.cli.calls import call, client_for, default_model

    client = client_for(url, api_key)
    if chat:
        question = {"messages": [{"role": "user", "content": prompt}], "options": options}
    else:
        # A shell eats the space between the prompt and an option.
        spaced = [
            option if prompt[-1:].isspace() or option[:1].isspace() else f" {option}"
            for option in options
        ]
        question = {"prompt": prompt, "options": spaced}
    reply = call(
        client,
        "/v1/choose",
        {"model": model or default_model(client), "min_coverage": min_coverage, **question},
    )
    if json:
        print(dumps(reply, indent=2, ensure_ascii=False))
    else:
        for option in reply["options"]:
            bar = "█" * round(option["probability"] * 20)
            print(f"{option['probability']:7.1%}  {bar:<20}  {option['text'].strip()}")
        verdict = (
            "none, below --min-coverage" if reply["choice"] is None else reply["choice"].strip()
        )
        print(
            f"\nchoice: {verdict}\n"
            f"coverage: {reply['coverage'] * 100:.3g}% of the model's probability"
        )
    raise typer.Exit(1 if reply["choice"] is None else 0)
