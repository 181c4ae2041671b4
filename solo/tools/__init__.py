"""Work on a collection of images, apart from any run."""

from solo.tools.checking import check
from solo.tools.packing import pack

__all__ = ["check", "pack"]
