"""A Hub repository as a store: listed at one commit, read by range, and downloaded file by file."""

import contextlib
import functools
import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_url, try_to_load_from_cache
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff, httpx

from gguf_core.errors import HubError, refusal
from gguf_core.files import LOCAL, Store
from gguf_core.header import Header, fetch_header
from gguf_core.references.syntax import HubOptions

logger = logging.getLogger(f"vllm.{__name__}")

_TOKEN = "give a token that may read it with --hf-token or HF_TOKEN"


def cached_folder(repo: str, options: HubOptions) -> Path | None:
    """The folder with whatever was downloaded of this revision."""
    try:
        folder = HfApi().snapshot_download(
            repo, revision=options.revision, cache_dir=options.cache_dir, local_files_only=True, ignore_patterns="*"
        )
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return None
    return Path(folder)


def open_repository(repo: str, options: HubOptions) -> tuple[Store, Path]:
    """The store and its top folder: the Hub's if it answers, else the cache's."""
    cached = cached_folder(repo, options)
    if cached and (options.offline or constants.HF_HUB_OFFLINE or not os.access(cached, os.W_OK)):
        return LOCAL, cached
    try:
        with _explained(repo, options):
            if options.offline:
                raise errors.OfflineModeIsEnabled
            return HubStore.at_revision(repo, options), Path(repo)
    except HubError as error:
        if not cached:
            raise
        logger.warning("Using the files in the cache. %s", error)
        return LOCAL, cached


@dataclass
class HubStore(Store):
    """A file's path is `org/repo/name`, which is also a reference to it."""

    repo: str
    commit: str
    sizes: dict[Path, int]
    options: HubOptions
    _headers: dict[Path, Header] = field(default_factory=dict)

    @classmethod
    def at_revision(cls, repo: str, options: HubOptions) -> "HubStore":
        api = HfApi(token=options.token)
        # This call is not retried, so a machine without a network turns to its cache at once.
        commit = api.model_info(repo, revision=options.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
        tree = api.list_repo_tree(repo, recursive=True, revision=commit)
        sizes = {Path(repo, entry.path): entry.size for entry in tree if isinstance(entry, RepoFile)}
        return cls(repo, str(commit), sizes, options)

    def list_folder(self, folder: Path) -> tuple[list[Path], list[Path]]:
        children = sorted(path for path in self._children.get(folder, ()) if not path.name.startswith("."))
        return [path for path in children if path in self.sizes], [path for path in children if path not in self.sizes]

    def exists(self, path: Path) -> bool:
        return path in self.sizes

    def is_gguf(self, path: Path) -> bool:
        return path.suffix.lower() == ".gguf"

    def header(self, path: Path) -> Header:
        if path not in self._headers:
            self._headers[path] = fetch_header(path, self.sizes[path], functools.partial(self._read_range, path))
        return self._headers[path]

    def download(self, paths: Sequence[Path]) -> Sequence[Path]:
        files = [self._download(path, self.commit) for path in paths]
        # Asked for by branch, the library notes the branch's commit for offline starts. So that comes last.
        self._download(paths[0], self.options.revision)
        return files

    @functools.cached_property
    def _children(self) -> dict[Path, set[Path]]:
        children = defaultdict(set)
        for file in self.sizes:
            for path in (file, *file.parents[:-3]):
                children[path.parent].add(path)
        return children

    def _name(self, path: Path) -> str:
        return path.relative_to(self.repo).as_posix()

    def _download(self, path: Path, revision: str | None) -> Path:
        api, name = HfApi(token=self.options.token), self._name(path)
        with _explained(path, self.options):
            return Path(api.hf_hub_download(self.repo, name, revision=revision, cache_dir=self.options.cache_dir))

    def _read_range(self, path: Path, offset: int, length: int) -> bytes:
        cached = try_to_load_from_cache(self.repo, self._name(path), self.options.cache_dir, self.commit)
        if isinstance(cached, str) and os.path.getsize(cached) == self.sizes[path]:
            with open(cached, "rb") as file:
                file.seek(offset)
                return file.read(length)
        url = hf_hub_url(self.repo, self._name(path), revision=self.commit)
        headers = build_hf_headers(token=self.options.token)
        headers |= {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
        with (
            _explained(path, self.options),
            http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response,
        ):
            hf_raise_for_status(response)
            # Some mirrors ignore the range, and send the file from its start.
            position, data = offset if response.status_code == httpx.codes.PARTIAL_CONTENT else 0, bytearray()
            for chunk in response.iter_bytes():
                data += chunk[max(offset - position, 0) :]
                position += len(chunk)
                if len(data) >= length:
                    return bytes(data[:length])
        raise refusal(path, "the Hub sent fewer bytes than it lists", "Try again", HubError)


@contextlib.contextmanager
def _explained(subject: str | Path, options: HubOptions) -> Iterator[None]:
    try:
        yield
    except (OSError, httpx.HTTPError, errors.HFValidationError) as error:
        raise refusal(subject, *_explanation(error, options), HubError) from error


def _explanation(error: Exception, options: HubOptions) -> tuple[str, str]:
    if isinstance(error, errors.OfflineModeIsEnabled):
        cause = "this is not a local path, it is not in the Hub cache, and the Hub is switched off (HF_HUB_OFFLINE)"
        return cause, "Check the name, or run `gguf-suite prepare` on it while online"
    if isinstance(error, errors.GatedRepoError):
        return "the repository is gated", f"Accept its terms on the Hub, and {_TOKEN}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the repository has no revision {options.revision!r}", "Check --revision"
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    # To a stranger, the Hub answers 401 whether a repository is private or does not exist.
    if status == 401 or isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        cause = "this is neither a local path nor a repository that the Hub shows you"
        return cause, f"Check the name. If it is private, {_TOKEN}"
    if isinstance(error, errors.HfHubHTTPError):
        remedy = f"If it persists, {_TOKEN}" if status == 403 else "Try again later"
        return f"the Hub answered {status} {error.response.reason_phrase}", remedy
    if isinstance(error, OSError) and error.errno:
        return f"the download cannot be saved ({error.strerror})", "Choose another folder with --download-dir"
    return f"the Hub cannot be reached ({error})", "Check the network, and HF_ENDPOINT if it is set"
