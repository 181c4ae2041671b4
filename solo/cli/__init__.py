"""The `solo` command: arguments, messages and the exit status. It imports torch late."""

from solo.cli.app import main

__all__ = ["main"]
