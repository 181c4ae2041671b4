"""The defaults of release 0.1.0, whose runs did not store which keys their command stated.

`released.json` never changes. It has the values of the default config, and for each method and each
shipped recipe those that differ from them.
"""

import functools
import json
from pathlib import Path
from typing import Any

from solo.config.convert import leaves, plain
from solo.config.load import load_config

ABSENT = "absent"  # the value of a key that the release did not have


def changed_defaults(recipes: list[str], method: str) -> dict[str, Any]:
    """Key -> its released default, where a command with these recipes now gets another."""
    table = _table()
    known = [name for name in recipes if name in table["recipes"]]
    if known and table["recipes"][known[-1]].get("method", "simclr") == method:
        changes = table["recipes"][known[-1]]
        now = load_config(known[-1])
    elif method in table["methods"]:
        changes = table["methods"][method]
        now = load_config({"method": method})
    else:
        return {}
    old = table["default"] | changes
    new = dict(leaves(plain(now)))
    return {
        key: old.get(key, ABSENT)
        for key in old.keys() | new.keys()
        if old.get(key, ABSENT) != new.get(key, ABSENT)
    }


@functools.cache
def _table() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("released.json").read_bytes())
