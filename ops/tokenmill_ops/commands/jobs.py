"""List, show, cancel and delete any tenant's jobs."""

from typing import Annotated, Literal

import typer
from pydantic import Field

from tokenmill_ops.admin.settings import AdminSettings

JobId = Annotated[str, typer.Argument(metavar="ID", help="A job's id, or its reply's.")]


class JobListSettings(AdminSettings):
    status: (
        Literal["queued", "in_progress", "completed", "failed", "cancelled", "expired"] | None
    ) = None
    """Only jobs that have this status."""
    tenant: str | None = None
    """Only this tenant's jobs."""
    limit: int | None = Field(None, ge=1)
    """Only this many of the newest. By default, all."""


def list_(settings: JobListSettings) -> None:
    """List jobs, newest first."""
    from tokenmill_ops.admin.session import Session, moment

    filters = {"status": settings.status, "tenant": settings.tenant}
    columns = ("id", "tenant", "model", "status")
    with Session(settings) as session:
        session.print_list(
            session.read_pages("/admin/jobs", settings.limit, **filters),
            ["Job", "Tenant", "Model"],
            ["Status", "Created (UTC)"],
            lambda job: (*(job[name] for name in columns), moment(job["created_at"])),
        )


def show(settings: AdminSettings, job_id: JobId) -> None:
    """Show a job's timings, attempts, error and metadata. As JSON, its result too."""
    from tokenmill_ops.admin.job_lines import describe_job
    from tokenmill_ops.admin.session import Session

    with Session(settings) as session:
        job = session.act("GET", "jobs", job_id)
        session.print_record(job, describe_job(job))


def cancel(settings: AdminSettings, job_id: JobId) -> None:
    """Cancel a job, unless it has ended."""
    from tokenmill_ops.admin.session import Session

    with Session(settings) as session:
        job = session.act("POST", "jobs", job_id, "/cancel")
        session.print_record(job, [f"The status of {job['id']} is {job['status']}."])


def delete(settings: AdminSettings, job_id: JobId) -> None:
    """Cancel a job unless it has ended, and forget it with its prompt and its reply."""
    from tokenmill_ops.admin.session import Session

    with Session(settings) as session:
        job = session.act("DELETE", "jobs", job_id)
        session.print_record(job, [f"Deleted {job['id']}."])


COMMANDS = (list_, show, cancel, delete)
