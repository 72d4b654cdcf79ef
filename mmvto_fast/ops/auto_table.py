"""The file format of the table behind `backend="auto"`: a JSON list of rules.

A rule has conditions, which are shell patterns, and settings. A condition that is left out matches every call, and a
setting comes from the first matching rule that has it.
"""

import json
import os
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mmvto_fast.formats import parse_json, read_bounded

Rule = dict[str, Any]

COMMITTED = Path(__file__).with_suffix(".json")
OVERRIDE_VARIABLE = "MMVTO_FAST_AUTO_TABLE"
CONDITIONS = ("family", "arch", "isa", "dtype", "form", "size")
_SETTINGS = {"backends": list, "sdpa_kernels": list, "tiles": dict}


def read_rules(path: Path) -> list[Rule]:
    try:
        rules = parse_json(read_bounded(path))
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read the auto table {path}: {error}") from error
    if not isinstance(rules, list) or not all(isinstance(rule, dict) for rule in rules):
        raise ValueError(f"the auto table {path} must be a list of rules")
    kinds = dict.fromkeys((*CONDITIONS, "note"), str) | _SETTINGS
    for rule in rules:
        for key, value in rule.items():
            if key not in kinds:
                raise ValueError(f"the auto table {path} has the key {key!r:.80}; expected any of {', '.join(kinds)}")
            if not isinstance(value, kinds[key]):
                raise ValueError(
                    f"in the auto table {path}, {key!r} must be a {kinds[key].__name__}, got {value!r:.80}"
                )
    return rules


def write_rules(path: Path, rules: list[Rule]) -> None:
    path.write_text("[\n" + ",\n".join(f"  {json.dumps(rule)}" for rule in rules) + "\n]\n")


def committed_rules() -> list[Rule]:
    return read_rules(COMMITTED)


def rules_for(arch: str) -> list[Rule]:
    """The committed rules that can apply to such a GPU."""
    return [rule for rule in committed_rules() if fnmatchcase(arch, rule.get("arch", "*")) and "isa" not in rule]


def users_rules() -> list[Rule]:
    return read_rules(Path(os.environ[OVERRIDE_VARIABLE])) if os.environ.get(OVERRIDE_VARIABLE) else []
