"""The form in which a stored Response is kept: without what its conversation has, or its prompt."""

import msgspec

from tokenmill.jobs import Job
from tokenmill_api.dialects.responses.view import COMPACT_VERSION, Place, ResponseView


class _Placed(msgspec.Struct):
    place: Place | None = None


def place_of(view: bytes) -> Place | None:
    """None for a response whose view has its whole input. A view of any version can be asked."""
    return msgspec.json.decode(view, type=_Placed).place


def compact(job: Job, view: bytes, place: Place | None) -> tuple[bytes, Job | None]:
    """The view to store, and a record for after the job's end, unless the reply shows its prompt.

    With a `place`, the input is there and not in the view.
    """
    whole = ResponseView.decode(view)
    stored = msgspec.structs.replace(
        whole,
        version=max(whole.version, COMPACT_VERSION),
        num_prompt_tokens=sum(map(len, job.prompts)),
        input_items=msgspec.Raw(b"[]") if place else whole.input_items,
        place=place,
    )
    shows_prompt = whole.return_token_ids or whole.prompt_logprobs is not None
    ended = None if shows_prompt else msgspec.structs.replace(job, prompts=[[]])
    return msgspec.json.encode(stored), ended
