"""The API's reference at /docs and /redoc, from files that are installed with the server.

A viewer's files are at its own path, as `?file=NAME`. So they need no key either, and pass any
proxy that lets the viewer through.
"""

from importlib.resources import files
from typing import Literal

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse, HTMLResponse

router = APIRouter(include_in_schema=False)

# ReDoc would fetch its logo from its maker's site.
_HEADERS = {
    "content-security-policy": "default-src 'self' 'unsafe-inline' data: blob:; "
    "frame-ancestors 'none'"
}


@router.api_route("/docs", methods=["GET", "HEAD"])
def swagger_ui(file: Literal["swagger-ui-bundle.js", "swagger-ui.css"] | None = None) -> Response:
    return _viewer_file(file) if file else _viewer("swagger.html")


@router.api_route("/redoc", methods=["GET", "HEAD"])
def redoc(file: Literal["redoc.standalone.js"] | None = None) -> Response:
    return _viewer_file(file) if file else _viewer("redoc.html")


def _viewer(name: str) -> Response:
    return HTMLResponse((files(__package__) / name).read_bytes(), headers=_HEADERS)


def _viewer_file(name: str) -> Response:
    return FileResponse(str(files("fastapi_offline") / "static" / name))
