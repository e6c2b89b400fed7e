"""Judges `rankrun why` and `rankrun status` against a folder of logs with an `expected.jsonl`."""

import json


def labels(folder):
    return [json.loads(line) for line in (folder / "expected.jsonl").read_text().splitlines()]


def mistakes(cause, label):
    """What is wrong with a cause, of its kind, rank, host and words. `unknown` alone means no failure."""
    is_success = cause["kind"] == "unknown" and "no failure" in cause["what"]
    said = " ".join([cause["what"], *cause["evidence"]]).lower()
    is_right = {
        "kind": (None if is_success else cause["kind"]) in label["kinds"],
        "rank": label["ranks"] is None or cause["rank"] in label["ranks"],
        "host": label["hosts"] is None or cause["host"] in label["hosts"],
        "words": (label["mentions"] or "").lower() in said,
    }
    return [name for name, right in is_right.items() if not right]


def misread(progress, label):
    """The fields of `progress` in `status --json` that are wrong."""
    progress = progress or {}
    seconds = label.get("step_seconds")
    is_right = {
        "step": progress.get("step") in label["steps"],
        "total": progress.get("total") in label["totals"],
        "loss": progress.get("loss") in label["losses"],
        "epoch": progress.get("epoch") == label.get("epoch"),
        "time": seconds is None or abs((progress.get("step_seconds") or 0) - seconds) < 1e-6,
    }
    return [name for name, right in is_right.items() if not right]
