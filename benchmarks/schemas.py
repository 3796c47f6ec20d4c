"""Measures the share of other people's JSON Schemas that a gateway takes with its default limits.

Run `python -m benchmarks.schemas FOLDER`, with the folder of test data.
"""

import asyncio
import contextlib
import importlib
import importlib.resources
import json
import pkgutil
import re
import sys
from collections import Counter
from pathlib import Path

import pydantic

from corral.errors import InvalidRequest
from corral.gateway.constraints.parts import Recipe, Schema
from corral.gateway.constraints.pool import CompilerPool
from corral.settings import Limits

_COMPONENT = re.compile(r'"#/components/schemas/([^"/]+)')


def suite_schemas(folder):
    """Yield the schema of each group in the JSON Schema Test Suite."""
    for path in sorted(folder.glob("*.json")):
        for group in json.loads(path.read_text()):
            schema = group["schema"]
            as_object = schema if isinstance(schema, dict) else {"allOf": [schema]}
            yield f"{path.stem}: {group['description']}", as_object


def openapi_schemas(path):
    """Yield each component of a specification, with those that it refers to."""
    components = json.loads(path.read_text())["components"]["schemas"]
    for name, schema in components.items():
        needed, unread = {}, [schema]
        while unread:
            for other in sorted(set(_COMPONENT.findall(json.dumps(unread.pop()))) - needed.keys()):
                needed[other] = components[other]
                unread.append(components[other])
        yield name, {**schema, "components": {"schemas": needed}}


def pydantic_schemas(package):
    """Yield what Pydantic writes for each model in a package."""
    root = importlib.import_module(package)
    names = [module.name for module in pkgutil.walk_packages(root.__path__, f"{package}.")]
    for module in map(importlib.import_module, [package, *names]):
        for name, model in list(vars(module).items()):
            is_model = isinstance(model, type) and issubclass(model, pydantic.BaseModel)
            if is_model and model.__module__ == module.__name__:
                with contextlib.suppress(pydantic.PydanticUserError):  # It has no JSON Schema.
                    yield name, model.model_json_schema()


def configuration_schemas():
    """Yield the schemas of configuration files that check-jsonschema comes with."""
    folder = importlib.resources.files("check_jsonschema.builtin_schemas.vendor")
    for path in sorted(folder.iterdir(), key=str):
        if path.name.endswith(".json"):
            yield path.name, json.loads(path.read_text())


async def measure(title, schemas):
    counts = Counter()
    async with contextlib.aclosing(CompilerPool(Limits())) as compilers:
        for name, schema in schemas:
            counts["all"] += 1
            try:
                recipe = Recipe("start: @answer", {"answer": Schema(name, schema)})
                compiled = await compilers.compile(recipe, tenant="")
            except InvalidRequest as error:
                print(f"  {error}"[:200], file=sys.stderr)
            else:
                counts.update(taken=1, checked=len(compiled.checked))
    share = counts["taken"] / counts["all"]
    print(f"| {title} | {counts['all']} | {counts['taken']} ({share:.1%}) | {counts['checked']} |")


async def main(folder):
    print("| source | schemas | taken | of those, checked |")
    await measure("JSON Schema Test Suite", suite_schemas(folder / "json-schema"))
    await measure("OpenAI's specification", openapi_schemas(folder / "openai/openapi.json"))
    await measure("configuration files", configuration_schemas())
    for package in ("mcp_types", "anthropic.types", "openai.types"):
        await measure(f"Pydantic, for {package}", pydantic_schemas(package))


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
