"""Preparing a collection: near-duplicates, leaks, outliers, and what to label next."""

from solo.curation.curating import Curation, curate

__all__ = ["Curation", "curate"]
