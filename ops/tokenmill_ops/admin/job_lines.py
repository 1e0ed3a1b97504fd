"""`tokenmill jobs show`, for people."""

from collections.abc import Iterator

from tokenmill_ops.admin.session import Record, moment

_AFTER_CREATION = {"Started": "started_at", "First token": "first_token_at", "Ended": "ended_at"}


def describe_job(job: Record) -> Iterator[str]:
    return (f"{label:<12} {value}" for label, value in _fields(job) if value is not None)


def _fields(job: Record) -> Iterator[tuple[str, object]]:
    yield "Job", job["id"]
    for name in ("status", "tenant", "model", "lane", "attempts"):
        yield name.capitalize(), job[name]
    yield "Endpoint", job["url"]
    yield "Worker", job["worker"] or None
    yield "Tokens", f"{job['progress']['generated_tokens']:,} generated"
    yield "Created", f"{moment(job['created_at'])} UTC"
    for label, name in _AFTER_CREATION.items():
        if job[name]:
            yield label, f"{moment(job[name])} UTC, after {job[name] - job['created_at']:,.3f} s"
    label, name = (
        ("Kept until", "retained_until") if job["ended_at"] else ("Deadline", "deadline_at")
    )
    yield label, f"{moment(job[name])} UTC"
    for label, name in (("Waiting", "waiting_reason"), ("Error", "error")):
        if cause := job.get(name):
            yield label, f"{cause['code']}: {cause['message']}"
    for name, value in (job.get("metadata") or {}).items():
        yield "Metadata", f"{name} = {value}"
