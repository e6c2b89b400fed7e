"""The accuracy of `rankrun why` on a folder of labelled logs, as in `../shared/data/log-shapes`."""

import sys
from collections import Counter
from pathlib import Path

from measure import table, workplace

import verdicts  # isort: skip

folder, counts = Path(sys.argv[1]).resolve(), Counter[str]()
with workplace() as place:
    for label in verdicts.labels(folder):
        cause = place.json("why", folder / label["log"])
        wrong = verdicts.mistakes(cause, label)
        if label["kinds"] == [None]:
            outcome = "Successful, but not called so" if wrong else "Successful, and not blamed"
        elif cause["kind"] == "unknown":
            outcome = "Failed: no cause named"
        else:
            outcome = (
                "Failed: wrong kind"
                if "kind" in wrong
                else "Failed: right kind, but another rank, host or line"
                if wrong
                else "Failed: fully right"
            )
        counts[outcome] += 1
        if wrong:
            print(label, wrong, cause, sep="\n  ", file=sys.stderr)
table(["Logs", "Count"], sorted(counts.items()))
