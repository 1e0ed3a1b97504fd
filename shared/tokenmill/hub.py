"""Fetches files of one commit from the Hugging Face hub, or from its cache if the hub is away."""

import logging
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from tokenmill.errors import StartupError

logger = logging.getLogger(__name__)

_DEFAULT_REVISION = "main"
# How long the hub may take to name a revision's commit. Its library would wait for ever.
_TIMEOUT_SECONDS = 30.0
_TIMEOUT_SECONDS_IF_CACHED = 5.0


def fetch_snapshot(
    repository: str, revision: str | None, patterns: list[str], optional: Sequence[str] = ()
) -> Path:
    """The cache's folder for one commit, with the files that match. It is named for the commit.

    While the hub is away, the cache may lack the files of those patterns that are also `optional`.
    """
    try:
        return _fetch(repository, revision or _DEFAULT_REVISION, patterns, optional)
    except Exception as error:  # the library lets those of its transports through
        source = f"{repository}@{revision}" if revision else repository
        raise StartupError(
            f"model {source!r} is not a folder and could not be fetched from the hub: "
            f"{_explain(error)}"
        ) from error


def is_known_to_lack(repository: str, commit: str, name: str) -> bool:
    """Whether a file that the cache lacks is missing from the commit too, by the cache alone."""
    try:
        files = huggingface_hub.get_cached_repo_tree(repository, revision=commit)
    except CachedRepoTreeNotFoundError:
        found = huggingface_hub.try_to_load_from_cache(repository, name, revision=commit)
        return found is huggingface_hub._CACHED_NO_EXIST
    return all(file.path != name for file in files)


def _fetch(repository: str, revision: str, patterns: list[str], optional: Sequence[str]) -> Path:
    whole = _find_in_cache(repository, revision, patterns)
    if whole and whole.name == revision and _has_file_list(repository, revision):
        return whole  # a commit never changes
    needed = [pattern for pattern in patterns if pattern not in optional]
    cached = whole or _find_in_cache(repository, revision, needed)
    if not cached:
        logger.info("fetching %s@%s, which is not wholly in the cache", repository, revision)
    timeout = _TIMEOUT_SECONDS_IF_CACHED if cached else _TIMEOUT_SECONDS
    try:
        commit = huggingface_hub.model_info(repository, revision=revision, timeout=timeout).sha
    except Exception as error:
        if not cached or isinstance(error, RevisionNotFoundError):
            raise
        level = logging.INFO if isinstance(error, OfflineModeIsEnabled) else logging.WARNING
        message = "using %s from the cache, at commit %s, and not from the hub: %s"
        logger.log(level, message, repository, cached.name, _explain(error))
        if not whole:
            logger.warning("the cache lacks its %s", " or ".join(optional))
        return cached
    if commit != revision:
        logger.info("%s@%s is commit %s", repository, revision, commit)
    folder = Path(
        huggingface_hub.snapshot_download(repository, revision=commit, allow_patterns=patterns)
    )
    if folder.name != revision and folder != cached:
        _record_revision(folder, revision)
    return folder


def _find_in_cache(repository: str, revision: str, patterns: list[str]) -> Path | None:
    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision, allow_patterns=patterns, local_files_only=True
        )
    except LocalEntryNotFoundError:
        return None
    return Path(folder)


def _has_file_list(repository: str, commit: str) -> bool:
    """Without one, as in a cache that another program filled, a folder may lack files unnoticed."""
    try:
        huggingface_hub.get_cached_repo_tree(repository, revision=commit)
    except CachedRepoTreeNotFoundError:
        return False
    return True


def _record_revision(folder: Path, revision: str) -> None:
    """Notes a branch's commit for a start without the hub, which a download by commit does not."""
    reference = folder.parent.parent / "refs" / revision
    draft = reference.with_name(f"{reference.name}.{uuid.uuid4().hex}.tmp")
    with suppress(OSError):  # a cache may be read-only
        reference.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(folder.name)
        draft.replace(reference)


def _explain(error: BaseException) -> str:
    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    match error:
        case GatedRepoError():
            return f"it is gated, so accept its terms on its page there; {_token_advice()}"
        case RevisionNotFoundError():
            return "it has no such branch, tag or commit"
        case RepositoryNotFoundError():
            return f"no public model has that name; if it is private, {_token_advice()}"
        case HfHubHTTPError() if error.response.status_code in (401, 403):
            return f"access was refused, as to a gated or private model; {_token_advice()}"
        case HfHubHTTPError():
            return f"it answered with status {error.response.status_code}"
        case OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set"
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _token_advice() -> str:
    if huggingface_hub.get_token():
        return "the token in use, from HF_TOKEN or a saved login, has no access to it"
    return "set HF_TOKEN to the token of an account that has access"
