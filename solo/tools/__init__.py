"""Work on images and finished models, apart from any run."""

from solo.tools.checking import check
from solo.tools.embedding import embed
from solo.tools.exports import export
from solo.tools.loading import load_weights
from solo.tools.neighbours import knn
from solo.tools.packing import pack
from solo.tools.searching import search

__all__ = ["check", "embed", "export", "knn", "load_weights", "pack", "search"]
