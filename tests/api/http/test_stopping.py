"""A stop that comes between a request's write to the store and its reply."""

import asyncio

import httpx

from tokenmill.broker.producer import Producer
from tokenmill.settings import ApiSettings
from tokenmill_api.app import create_app
from tokenmill_api.jobs.replies import Reply
from tokenmill_api.ledger.ledger import Ledger
from tokenmill_api.prompting.served import open_models


async def test_a_request_that_has_created_something_is_told_so(scripted, tmp_path, monkeypatch):
    """After a 503 its retry would create another, and an upload would lose its content."""
    settings = ApiSettings(
        model=[scripted.model], redis_url=scripted.redis_url, data_dir=tmp_path, api_keys=["own:k"]
    )
    app = create_app(settings, open_models(settings.model, [], None))
    requests = []

    def then_stop(method):
        async def call(*arguments):
            result = await method(*arguments)
            if requests:
                requests.pop().cancel()
                await asyncio.sleep(0)
            return result

        return call

    async def serve(scope, receive, send):
        requests[:] = [asyncio.create_task(app(scope | {"state": {**state}}, receive, send))]
        await requests[0]

    async def create(path, **content):
        reply = await http.post(path, **content)
        assert not requests and reply.is_success, path
        return reply.json()["id"]

    monkeypatch.setattr(Ledger, "add", then_stop(Ledger.add))
    monkeypatch.setattr(Producer, "state", then_stop(Producer.state))
    monkeypatch.setattr(Reply, "final_body", then_stop(Reply.final_body))
    http = httpx.AsyncClient(transport=httpx.ASGITransport(serve), base_url="http://mill/v1")
    http.headers["x-api-key"] = "k"
    async with app.router.lifespan_context(app) as state, http:
        await create("completions", json={"prompt": "Hi", "max_tokens": 1})
        await create("jobs", json={"url": "/v1/completions", "body": {"prompt": "Hi"}})
        await create("responses", json={"input": "Hi", "background": True})
        file_id = await create("files", files={"file": ("a", b"row")}, data={"purpose": "batch"})
        await create("batches", json={"input_file_id": file_id, "endpoint": "/v1/completions"})
        assert (await http.get(f"files/{file_id}/content")).content == b"row"
