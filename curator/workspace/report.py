"""The workspace status and the HTML report."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from curator import report
from curator.report.status import read_status
from curator.workspace.base import Location, WorkspaceBase, to_path

if TYPE_CHECKING:
    from curator.report.status import WorkspaceStatus


class ReportMethods(WorkspaceBase):
    def status(self) -> WorkspaceStatus:
        """Summarise the workspace. This loads no model.

        Returns:
            The sets, rounds, labels and annotators, whether another round is worth it, warnings about the active
            model, and the next step.
        """
        return read_status(self._context)

    def report(self, output: Location | None = None) -> Path:
        """Write the results, misjudged clips, rounds and a map of the pool as one HTML file that opens offline.

        Args:
            output: The file. Default: `reports/report.html` in the workspace.

        Returns:
            Its path.
        """
        return report.builder.write_report(self._context, to_path(output))
