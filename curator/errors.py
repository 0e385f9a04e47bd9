"""Errors that a user can act on. The CLI prints these without a traceback."""


class CuratorError(Exception):
    """A problem whose message names the cause and the fix."""


class AudioError(CuratorError):
    """One file or span cannot be used. Jobs exclude it and continue."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind = kind
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


class StudioError(CuratorError):
    """Label Studio refused a request."""


class StudioUnavailable(StudioError):
    """Label Studio did not answer. A later retry may succeed."""
