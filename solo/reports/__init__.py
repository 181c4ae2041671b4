"""One self-contained HTML page about a run, or comparing several."""

from solo.reports.page import report

__all__ = ["report"]
