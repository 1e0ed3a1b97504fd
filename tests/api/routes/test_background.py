"""Stored and background responses, through the official SDK."""

import openai
import pytest

from harness import MODEL
from harness.scripted import script_text
from harness.waiting import wait_for


def test_a_background_response_survives_restarts_and_resumes_at_any_front_end(fleet):
    first = fleet.start_api()
    stream = first.client().responses.create(
        model=MODEL, input=script_text("One two three."), background=True, stream=True
    )
    created = next(stream)
    stream.close()
    assert first.client().responses.retrieve(created.response.id).status == "queued"
    first.kill()
    fleet.store.restart()
    responses = fleet.start_api().client().responses
    fleet.start_worker()

    events = [created, *responses.retrieve(created.response.id, stream=True, starting_after=0)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events == list(responses.retrieve(created.response.id, stream=True))
    assert responses.retrieve(created.response.id) == events[-1].response
    with responses.stream(response_id=created.response.id) as replay:
        assert replay.get_final_response().output_text == "One two three."


def test_cancel_and_delete(scripted):
    responses = scripted.client().responses
    response = responses.create(model=MODEL, input="Go", max_output_tokens=8000, background=True)
    assert response.status in ("queued", "in_progress")
    wait_for(lambda: responses.retrieve(response.id).output_text)
    cancelled = responses.cancel(response.id)
    assert cancelled.status == "cancelled" and cancelled.output_text
    assert responses.cancel(response.id) == responses.retrieve(response.id) == cancelled

    responses.delete(response.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(response.id)
    assert not scripted.store.client.keys(f"*{response.id.removeprefix('resp_')}*")


def test_a_conversation_continues_from_a_previous_response(scripted):
    responses = scripted.client().responses
    options = {"model": MODEL, "temperature": 0, "max_output_tokens": 16}
    first = responses.create(input="First", **options)
    second = responses.create(input="Second", previous_response_id=first.id, **options)
    responses.delete(first.id)
    third = responses.create(input="Third", previous_response_id=second.id, **options)

    texts = ["First", first.output_text, "Second", second.output_text, "Third"]
    roles = ["user", "assistant"] * 3
    spelt_out = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    assert responses.create(input=spelt_out, **options).output_text == third.output_text
    items = responses.input_items.list(third.id, limit=2, order="asc")
    assert [item.content[0].text for item in items] == texts
    assert responses.input_items.list(third.id).data[0].content[0].text == "Third"


def test_a_response_that_is_not_stored_cannot_be_retrieved_or_continued(scripted):
    responses = scripted.client().responses
    response = responses.create(model=MODEL, input="Hush", max_output_tokens=16, store=False)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(response.id)
    with pytest.raises(openai.BadRequestError) as refusal:
        responses.create(model=MODEL, input="And?", previous_response_id=response.id)
    assert refusal.value.param == "previous_response_id"
