"""The page that shows the routes. Its scripts come from the gateway, since they run as a person."""

from importlib.resources import files
from typing import Literal

from fastapi.openapi.docs import get_swagger_ui_html
from starlette.responses import FileResponse, Response

from corral.gateway.http.routing import new_router

router = new_router("Fleet")


@router.get("/docs", include_in_schema=False)
async def docs() -> Response:
    # Relative, so that the URLs also hold behind a proxy that adds a prefix.
    return get_swagger_ui_html(
        title="Corral",
        openapi_url="openapi.json",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="data:,",
    )


@router.get("/docs/{name}", include_in_schema=False)
async def docs_file(name: Literal["swagger-ui-bundle.js", "swagger-ui.css"]) -> Response:
    return FileResponse(str(files("fastapi_offline") / "static" / name))
