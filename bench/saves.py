"""200 kills in the middle of saves, with four real trainers. Any wrong resume fails an assertion."""

import sys

from measure import table, workplace

import kills  # isort: skip

EACH = int(sys.argv[1]) if sys.argv[1:] else 50

rows = []
for trainer in sys.argv[2:] or kills.TRAINERS:
    with workplace() as place:
        rows.append([trainer, *kills.campaign(place, trainer, EACH, steps=6 * EACH), "equal"])
        print(rows[-1], place.started[-1].err.split("rankrun: succeeded")[-1], file=sys.stderr)
table(
    ["Trainer", "Kills in a save", "Torn checkpoints passed over", "Resumes", "Final weights"], rows
)
