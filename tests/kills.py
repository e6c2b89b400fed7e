"""Kills real trainers in the middle of their saves, and compares the outcome with an undisturbed run's."""

import json
import shutil
import signal
from pathlib import Path

from harness import ROOT

TRAINERS = {
    "hugging_face": "checkpoint-*",
    "distributed_checkpoint": "step-*",
    "zero": "global_step*",
    "lightning_module": "*.ckpt",
}


def campaign(rankrun, trainer, kills, steps, timeout=None):
    """Gives the numbers of kills, of torn checkpoints that were passed over, and of resumes."""
    rankrun.write(
        "job.yaml",
        f"""
        procs_per_node: 2
        preload: auto
        command: [python, {ROOT}/tests/trainers/{trainer}.py]
        args: {{--steps: {steps}, --kills: "${{KILLS}}", --resume: "{{checkpoint}}"}}
        checkpoints: {{dir: out, match: "{TRAINERS[trainer]}"}}
        restart: {{max: {kills}, backoff: 0s}}
        """,
    )

    def run(kills):
        started = rankrun.start(
            "run", "job.yaml", env={"KILLS": kills, "XDG_CACHE_HOME": rankrun.dir / "cache"}
        )
        started.popen.wait(timeout)
        return started.wait(), [(rankrun.dir / f"weights-{rank}").read_text() for rank in (0, 1)]

    _, expected = run(0)
    assert len(rankrun.events("checkpoint_saved")) == steps // 2
    whole = (rankrun.dir / "out").rename(rankrun.dir / "whole")
    done, weights = run(kills)
    causes = [event["cause"] for event in rankrun.events("attempt_ended")[:-1]]
    assert all(signal.SIGALRM.name in cause["what"] for cause in causes), causes
    resumes = [json.loads(line) for line in (rankrun.dir / "resumed").read_text().splitlines()]
    for name, files in resumes:
        assert {path.relative_to(whole / name) for path in (whole / name).rglob("*")} <= set(
            map(Path, files)
        )
    assert weights == expected
    shutil.rmtree(whole)
    return len(causes), done.err.count(" is incomplete: "), len(resumes)
