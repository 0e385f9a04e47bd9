"""Label Studio: the local server, practice and synchronization."""

from __future__ import annotations

from typing import TYPE_CHECKING

from curator import annotation
from curator.workspace.base import WorkspaceBase

if TYPE_CHECKING:
    from curator.annotation.connection import ServerInfo
    from curator.annotation.practice import PracticeResult
    from curator.annotation.push import PushResult
    from curator.labels.annotations import AnnotationCounts


class AnnotationMethods(WorkspaceBase):
    def studio_up(self) -> ServerInfo:
        """Start the local Label Studio on loopback, installing it on first use.

        Returns:
            Its address, and how to sign in.
        """
        return annotation.connection.start_server(self._context)

    def studio_down(self) -> bool:
        """Stop the local Label Studio. Its data is kept.

        Returns:
            True if it was running.
        """
        return annotation.connection.stop_server(self._context)

    def studio_invite(self) -> str:
        """Get the link with which annotators sign up.

        Returns:
            The link. Anyone who has it can join.
        """
        return annotation.connection.get_invite_url(self._context)

    def studio_practice(self, clips: int = 10, *, heatmaps: bool = True) -> PracticeResult:
        """Offer annotators labelled training clips, with the right answer after each. These are never gold items.

        Args:
            clips: How many, half of each class.
            heatmaps: Draw their heatmaps with the active model.

        Returns:
            The number of clips, and the link to them.
        """
        return annotation.practice.create_practice_set(self._context, clips=clips, heatmaps=heatmaps)

    def studio_push(self, *, follow: bool = False, interval: float = 10.0) -> list[PushResult]:
        """Pull, then distribute the pending trials among the annotators' queues. Safe to repeat.

        Args:
            follow: Continue until every trial has its required votes, creating and refilling queues.
            interval: Seconds between pushes, when following.

        Returns:
            For each round that still has pending trials, the number of tasks sent and each annotator's link.
        """
        if follow:
            return annotation.push.push_until_complete(self._context, interval=interval)
        return annotation.push.push_tasks(self._context)

    def studio_pull(self) -> AnnotationCounts:
        """Record the annotations that Label Studio holds. Safe to repeat.

        Returns:
            How many were new, changed, withdrawn, skipped and unchanged.
        """
        return annotation.sync.pull_annotations(self._context)
