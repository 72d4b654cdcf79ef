"""`make adopt OUT=folder`: turns what `make gpu-check` left there into the committed files."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks import merge
from benchmarks.command import run
from benchmarks.gpu_check import ROWS_FILE, TABLE_FILE
from mmvto_fast.bench import first_use
from mmvto_fast.bench.rows import newest, read_rows
from mmvto_fast.ops import auto_table
from mmvto_fast.publishing import write_file


def passed_kernels(findings: dict[str, Any]) -> list[str]:
    """Those that were right at least once and never wrong. `sdpa` counts only if all of PyTorch's kernels do."""
    statuses = defaultdict(set)
    for row in findings["results"]:
        statuses[first_use.kernel_name(row["family"], row["backend"].split()[0], row["dtype"])].add(row["status"])
    return sorted(name for name, found in statuses.items() if found - {"refused"} == {"ok"} and "reference" not in name)


def with_tuned(committed: list[auto_table.Rule], tuned: list[auto_table.Rule]) -> list[auto_table.Rule]:
    """The tuned rules go first, in place of any earlier ones for that architecture and dtype."""
    [note, *rules], scope = tuned, ("arch", "dtype")
    kept = [rule for rule in committed if any(rule.get(key) != rules[0][key] for key in scope)]
    return [rules[0] | note, *rules[1:], *kept]


def main(out: Path) -> None:
    """Merge the timed rows, record the kernels that `doctor` passed, and take over the table that it tuned."""
    if rows := newest(read_rows(out / ROWS_FILE)):
        if not any("cuda" in row for row in rows):
            raise ValueError(f"{out} holds a rehearsal: its rows are not from a GPU")
        merge.main([out / ROWS_FILE])
    if findings := _findings(out / "doctor.log"):
        passed = json.loads(first_use.PASSED.read_text())
        passed[findings["environment"]["hardware"]] = passed_kernels(findings)
        write_file(first_use.PASSED, lambda draft: draft.write_text(json.dumps(passed, indent=2) + "\n"))
        print(f"wrote {first_use.PASSED}")
    if _findings(out / "tune.log"):
        rules = with_tuned(auto_table.committed_rules(), auto_table.read_rules(out / TABLE_FILE))
        write_file(auto_table.COMMITTED, lambda draft: auto_table.write_rules(draft, rules))
        print(f"wrote {auto_table.COMMITTED}")


def _findings(log: Path) -> dict[str, Any] | None:
    """Of a `doctor --json` that ran to its end on a GPU."""
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    found = [json.loads(line) for line in lines if line.startswith('{"environment"')]
    return next((findings for findings in found if "cuda" in findings["environment"]), None)


if __name__ == "__main__":
    run(main)
