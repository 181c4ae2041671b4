"""python -m tests.pretend_gpu SCRIPT [ARGUMENTS], or -m MODULE in place of SCRIPT"""

import runpy
import sys
from pathlib import Path

from tests.pretend_gpu import pretend_gpu


def run(words):
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        sys.path.insert(0, str(Path(words[0]).absolute().parent))
        runpy.run_path(words[0], run_name="__main__")


def main(words):
    with pretend_gpu() as gpu:
        try:
            run(words)
        except SystemExit as ending:
            return gpu.report() or ending.code
    return gpu.report() or 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
