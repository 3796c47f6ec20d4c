"""`corral choose`: how likely a model finds each option."""

from typing import Annotated

import typer

from corral.cli.flags import DEFAULT_URL, ApiKey, GatewayUrl
from corral.cli.printing import as_json, show, show_json
from corral.client.gateway import with_spaces


def choose(
    prompt: Annotated[str, typer.Argument(help="The text that the options continue.")],
    options: Annotated[list[str], typer.Argument(help="Each is scored as a whole.")],
    space: Annotated[
        bool, typer.Option(help="Put a space between PROMPT and an option, unless there is one.")
    ] = True,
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
    given = options
    if chat:
        question = {"messages": [{"role": "user", "content": prompt}], "options": options}
    else:
        # A shell eats the space between the prompt and an option.
        options = with_spaces(prompt, options) if space else options
        question = {"prompt": prompt, "options": options}
    reply = call(
        client,
        "/v1/choose",
        {"model": model or default_model(client), "min_coverage": min_coverage, **question},
    )
    if json:
        show_json(reply)
    else:
        for option in reply["options"]:
            bar = "█" * round(option["probability"] * 20)
            scored = as_json(option["text"])
            show(f"{option['probability']:7.1%}  {bar:<20}  {scored}")
        verdict = (
            "none, below --min-coverage" if reply["choice"] is None else reply["choice"].strip()
        )
        show(
            f"\nchoice: {verdict}\n"
            f"coverage: {reply['coverage'] * 100:.3g}% of the model's probability"
        )
        if options != given:
            show("A space was put before the options. --no-space scores them as they are.")
    raise typer.Exit(1 if reply["choice"] is None else 0)
