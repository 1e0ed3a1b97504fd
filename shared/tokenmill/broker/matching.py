"""What a job needs of a worker, and what a worker can do. lua/matching.lua compares the two.

Waiting jobs with the same needs share a line, whose name is their affinity:

    <fingerprint>[+<weights>][;<feature>]...[;uses=<use>]...[;context=<tokens>][;not=<worker>]...

The weights are the last that wrote to the job's log. A feature is `plugin=<name>`,
`format=<version>` or `log=<format>`. `uses` is set by a worker whose engine refuses that, `context`
by one that is too small for the job, and `not` by one that had a fault in it.

A worker of release 1 looks only at the lines that have no `;`. It knows a model by its exact
fingerprint, so that is the one in a line's name, and the `lines` key has the other.
"""

from collections.abc import Iterable
from urllib.parse import quote

import msgspec

from tokenmill.broker.log import LOG_FORMAT
from tokenmill.engines import uses_of
from tokenmill.jobs import FORMAT_VERSION, Job

_ANY_PLUGIN = "plugin=*"


class Abilities(msgspec.Struct, frozen=True, kw_only=True):
    """What a worker can run, beside the weights in its report."""

    fingerprint: str
    max_model_len: int
    features: tuple[str, ...] = ()
    continues_across_weights: bool = False
    refusals: dict[str, str] = {}
    """The message for each use that its engine cannot honour."""

    def lacks(self, job: Job) -> list[str]:
        """The job's features that the worker does not have, and the uses that it refuses."""
        uses = uses_of(job.params, job.cache_salt) if self.refusals else ()
        return [f"uses={use}" for use in uses if use in self.refusals] + [
            feature
            for feature in features_needed(job)
            if feature not in self.features
            and f"{feature.partition('=')[0]}=*" not in self.features
        ]


def features_offered(plugins: Iterable[str] | None) -> tuple[str, ...]:
    """An engine that does not state its plugins is offered the jobs of all."""
    formats = (f"format={version}" for version in range(2, FORMAT_VERSION + 1))
    named = [_ANY_PLUGIN] if plugins is None else map(_plugin, plugins)
    return (*formats, f"log={LOG_FORMAT}", *named)


def features_needed(job: Job) -> list[str]:
    formats = [f"format={job.version}"] if job.version > 1 else []
    return formats + sorted(map(_plugin, job.params.processors))


def context_needed(job: Job) -> int:
    """The shortest context in which every choice of a job can begin."""
    return max(map(len, job.prompts)) + min(job.params.max_tokens, 1)


def _plugin(name: str) -> str:
    return f"plugin={quote(name, safe='')}"
