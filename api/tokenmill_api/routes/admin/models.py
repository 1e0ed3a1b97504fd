"""Models, added and removed while the fleet runs."""

import asyncio
import logging
import secrets
import time
from pathlib import Path
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import Field

from tokenmill.broker.roster import StoredModel, put_model
from tokenmill.catalog import pin_model, pool_for, split_model
from tokenmill.errors import RequestError, StartupError
from tokenmill_api.dialects.validation import Fields
from tokenmill_api.http.auth import ADMIN_PREFIX
from tokenmill_api.http.context import follower_of, front_end, read_json
from tokenmill_api.http.openapi import json_body
from tokenmill_api.http.streaming import json_response
from tokenmill_api.jobs.pools import Pool
from tokenmill_api.prompting.served import ServedModel

logger = logging.getLogger(__name__)

router = APIRouter(prefix=f"{ADMIN_PREFIX}/models")

_MAX_NAME_LENGTH = 256


class ModelRequest(Fields):
    model: str = Field(max_length=4096, description="As `--model`: [NAME=]SOURCE[@REVISION].")


@router.post("", openapi_extra=json_body(ModelRequest))
async def add_model(request: Request) -> Response:
    """Reads the model, and has every front end and chores process serve it. Safe to repeat."""
    asked, follower = ModelRequest.parse(await read_json(request)).model, follower_of(request)
    try:
        new = await asyncio.to_thread(_pin, asked)
        await follower.read()
        if not _is_there(request, new):
            model = await asyncio.to_thread(follower.models.open, new.flag)
            await _check_no_jobs_are_left(front_end(request).pools.of_shard(new.pool), model)
            await put_model(front_end(request).store, new)
            logger.info("an admin has added the model %s", new.flag)
            await follower.read()
            follower.models.adopt(new, model)
    except (StartupError, OSError) as error:
        message = f"The model cannot be added: {error}"
        raise RequestError(message, param="model", code="model_unusable") from error
    return json_response((await _describe_all(request))[new.name])


@router.get("")
async def list_models(request: Request) -> Response:
    """With those that are still loading here, or are removed and still have jobs."""
    await follower_of(request).read()
    return json_response({"object": "list", "data": list((await _describe_all(request)).values())})


@router.delete("/{model:path}")
async def remove_model(request: Request, model: str) -> Response:
    """New requests get 404. Jobs that were accepted finish, and can be read as before."""
    follower, parts = follower_of(request), front_end(request)
    await follower.read()
    stored = follower.roster.models.get(model)
    if stored is None:
        pool = parts.pools.named(model).id
        stored = StoredModel(id="", name=model, pool=pool, source="", at=0)
    if not stored.is_removed:
        removed = msgspec.structs.replace(stored, is_removed=True, at=time.time())
        await put_model(parts.store, removed)
        logger.info("an admin has removed the model %s", model)
        await follower.read()
    await follower.arrange_models()
    return json_response({"id": model, "object": "model", "deleted": True})


def _pin(asked: str) -> StoredModel:
    """Blocks. Every process must come to the same files, whenever and wherever it starts."""
    name, source = split_model(asked) if asked.isprintable() else ("", "")
    if not (source and 0 < len(name) <= _MAX_NAME_LENGTH) or "=" in name:
        message = f"'model' must be [NAME=]SOURCE, with a name of up to {_MAX_NAME_LENGTH} letters."
        raise RequestError(message, param="model")
    if Path(source).is_dir():
        source = str(Path(source).absolute())
    else:
        _, source = split_model(pin_model(asked))
    pool = pool_for(f"{name}={source}")
    return StoredModel(id=secrets.token_hex(8), name=name, pool=pool, source=source, at=time.time())


def _is_there(request: Request, new: StoredModel) -> bool:
    """Raises RequestError if another model has its name, or its queues."""
    stored = follower_of(request).roster.models
    taken = {pool.model.card.name: pool.id for pool in front_end(request).pools}
    taken |= {name: model.pool for name, model in stored.items()}
    if same := stored.get(new.name):
        if same.is_removed:
            del taken[new.name]
        elif same.source == new.source:
            return True
    for name, pool in taken.items():
        if name == new.name or pool == new.pool:
            message = f"There is a model {name!r} already. Remove it, or choose another name."
            raise RequestError(message, param="model", status=409, code="model_exists")
    return False


async def _check_no_jobs_are_left(removed: Pool | None, new: ServedModel) -> None:
    """Those of a removed model would be stranded by other files under its name."""
    if removed is None or removed.model.card.folder.resolve() == new.card.folder.resolve():
        return
    if count := (await removed.state()).unfinished:
        message = f"The removed model of this name has {count} jobs left. Wait, or cancel them."
        raise RequestError(message, param="model", status=409, code="model_exists")


async def _describe_all(request: Request) -> dict[str, dict[str, Any]]:
    follower, pools = follower_of(request), front_end(request).pools
    await follower.arrange_models()
    found: dict[str, Pool | None] = {pool.model.card.name: pool for pool in pools}
    found |= dict.fromkeys(follower.models.lineup.loading)
    described = {}
    for name, pool in found.items():
        stored = follower.roster.models.get(name)
        state = await pool.state() if pool else None
        is_removed = stored is not None and stored.is_removed
        described[name] = {
            "id": name,
            "object": "model",
            "source": (stored and stored.source) or follower.models.source_of(name),
            "origin": "admin" if stored and stored.source else "flag",
            "status": "removed" if is_removed else "serving" if pools.serves(name) else "loading",
            "live_workers": len(state.workers) if state else None,
            "unfinished_jobs": state.unfinished if state else None,
        }
    return described
