"""Download from a repository on the Hugging Face hub, with errors that name their true cause."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path


class Repository:
    """One commit of a repository. Making it downloads those of the `small_files` that it has."""

    def __init__(self, name: str, revision: str | None, small_files: Sequence[str]) -> None:
        import huggingface_hub

        self.name = name
        self._asked = revision
        revision = self._served_commit() or revision
        with self._explaining():
            folder = huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=list(small_files), tqdm_class=_no_bar()
            )
        self.folder = Path(str(folder))
        self.commit = self.folder.name  # The hub's cache names each snapshot's folder after its commit.

    def has(self, file: str) -> bool:
        """Whether the repository has a file. One that is missing from the cache may still be published."""
        import huggingface_hub

        if (self.folder / file).is_file():
            return True
        # Recent clients keep each commit's list of files, and so can answer offline.
        if hasattr(huggingface_hub, "get_cached_repo_tree"):
            with suppress(huggingface_hub.errors.CachedRepoTreeNotFoundError):
                entries = huggingface_hub.get_cached_repo_tree(self.name, revision=self.commit)
                return file in [entry.path for entry in entries]
        with self._explaining():
            return file in huggingface_hub.list_repo_files(self.name, revision=self.commit)

    def download(self, file: str) -> None:
        import huggingface_hub

        with self._explaining():
            huggingface_hub.hf_hub_download(self.name, file, revision=self.commit)

    def _served_commit(self) -> str | None:
        """Return the commit that `config.json` is served from, or `None` for an adapter or without a connection.

        `snapshot_download` would take the commit from the hub's index of models. A mirror's index can name a commit
        that the mirror does not hold, and the model would then seem not to exist.
        """
        import huggingface_hub

        # After a failure here, `snapshot_download` uses the cache or reports the cause.
        with suppress(OSError), self._explaining():
            # The index fails at once without a connection, whereas a request for a file is retried for half a minute.
            listed = huggingface_hub.model_info(self.name, revision=self._asked).siblings or []
            if any(file.rfilename == "config.json" for file in listed):
                # The download also notes the revision's commit in the cache, which later loads need offline.
                return Path(huggingface_hub.hf_hub_download(self.name, "config.json", revision=self._asked)).parent.name
        return None

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Replace the errors of the hub's client, and of its HTTP library, by ones that say what to do."""
        try:
            yield
        except Exception as error:
            # Before 1.0, the client makes its calls with `requests`.
            if not type(error).__module__.startswith(("huggingface_hub", "http", "requests")):
                raise
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> OSError:
        from huggingface_hub import errors, get_token

        # The client reports many refusals as cache misses, with the refusal as their cause.
        cause: BaseException = error
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            cause = error.__cause__
        response = getattr(cause, "response", None)
        status = getattr(response, "status_code", None)
        message = "" if response is None else response.headers.get("X-Error-Message", "").casefold()
        # The hub answers 401 for a missing or private repository too. Only its message tells a bad token apart.
        if status == 401 and get_token() and any(word in message for word in ("credentials", "token")):
            return PermissionError("the hub does not accept your token: run `hf auth login` again, or unset HF_TOKEN")
        if isinstance(cause, errors.GatedRepoError):
            return PermissionError(f"{self.name} is gated: accept its terms on the hub, then run `hf auth login`")
        if isinstance(cause, errors.RevisionNotFoundError):
            return FileNotFoundError(f"{self.name} has no revision {self._asked!r} on the hub")
        if status == 429:
            return ConnectionError(
                f"cannot download {self.name}: the hub's rate limit is reached. Wait a few minutes, or run "
                "`hf auth login` for a higher one"
            )
        if status is not None and status >= 500:
            return ConnectionError(f"cannot download {self.name}: the hub is down (status {status}). Try again later")
        at = f" at revision {self._asked!r}" if self._asked else ""
        if status in (401, 403, 404) or isinstance(cause, errors.HFValidationError):
            return FileNotFoundError(
                f"the model {self.name} is not a folder, and was not found on the hub{at} or is private"
            )
        return ConnectionError(
            f"cannot download {self.name}{at}, and the cache lacks part of it: no network connection to the hub "
            f"({type(cause).__name__}); connect, or give a folder"
        )


def _no_bar() -> type:
    """Return a progress bar class that draws nothing. The hub would draw a bar on every load, even from its cache."""
    from huggingface_hub.utils import tqdm

    class NoBar(tqdm):
        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})

    return NoBar
