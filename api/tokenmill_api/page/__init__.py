"""The status page: one document, put together from the files of this folder at start-up."""

import base64
import hashlib
from importlib.resources import files

from fastapi import APIRouter, Response

from tokenmill_api.page import reference

_SCRIPTS = (
    *("dom.js", "server.js", "keys.js", "chart.js", "fleet.js", "jobs.js", "usage.js"),
    *("tokens.js", "stream.js", "waiting.js", "playground.js", "main.js"),
)


def page_router() -> APIRouter:
    folder = files(__package__)
    style = (folder / "style.css").read_text("utf-8")
    script = "\n".join((folder / name).read_text("utf-8") for name in _SCRIPTS)
    document = (
        (folder / "index.html")
        .read_text("utf-8")
        .replace("<!-- style -->", f"<style>{style}</style>")
        .replace("<!-- script -->", f'<script type="module">{script}</script>')
    )
    headers = {
        "content-security-policy": _policy(style, script),
        "cache-control": "no-cache",
        "referrer-policy": "no-referrer",
        "x-content-type-options": "nosniff",
    }
    router = APIRouter()
    router.include_router(reference.router)

    @router.get("/", include_in_schema=False)
    async def status_page() -> Response:
        return Response(document, headers=headers, media_type="text/html")

    return router


def _policy(style: str, script: str) -> str:
    """Only this style and this script apply, and no string can be turned into markup."""
    return (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    )


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
