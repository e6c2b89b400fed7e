"""What the tests of job files share."""

import json
import shutil

from harness import ROOT

# A rank that prints what it was given, as JSON.
REPORT = """
    #!/usr/bin/env python3
    import json, os, socket, sys
    seen = {"args": sys.argv[1:], "env": dict(os.environ), "cwd": os.getcwd()}
    print(json.dumps(seen | {"host": socket.gethostname(), "python": sys.prefix}))
"""


def job(rankrun, text, name="job.yaml"):
    """Writes a job file. Without a command of its own, its ranks run REPORT."""
    rankrun.write("report.py", REPORT)
    path = rankrun.write(name, text)
    if "command:" not in text:
        path.write_text(path.read_text() + f"\ncommand: [python3, {rankrun.dir}/report.py]\n")
    return path


def seen(rankrun, rank=0, attempt=0):
    return json.loads(rankrun.log(rank, attempt=attempt))


def step_log(rankrun, step, host="*"):
    (path,) = rankrun.run_dir.glob(f"steps/{host}/{step}.log")
    return path.read_text()


def example(rankrun, name):
    """A copy of an example to run in, with REPORT beside it."""
    folder = shutil.copytree(ROOT / "examples" / name, rankrun.dir / name)
    rankrun.write(f"{name}/report.py", REPORT)
    return folder


def submit(rankrun, *words, state="COMPLETED", **options):
    """Submits a job and waits for its end. It gives the job's id and its batch output."""
    job_id = rankrun.json("submit", *words, on="login", **options)["job_id"]
    shown = rankrun.await_job(job_id)
    files = sorted({shown["StdOut"], shown["StdErr"]})
    output = "".join(open(file).read() for file in files)  # noqa: SIM115
    assert shown["JobState"] == state, output
    return job_id, output


def count_calls(rankrun, *programs):
    """Has these Slurm clients note each call. Gives a function that takes the calls so far."""
    calls = rankrun.dir / "calls"
    for program in programs:
        script = f'#!/bin/sh\necho "{program} $*" >>{calls}\nexec /usr/bin/{program} "$@"'
        rankrun.write(f"counting/{program}", script)
    rankrun.env["PATH"] = f"{rankrun.dir}/counting:{rankrun.env['PATH']}"

    def take():
        noted = calls.read_text().splitlines() if calls.exists() else []
        calls.write_text("")
        return noted

    return take
