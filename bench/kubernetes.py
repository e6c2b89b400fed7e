"""The time from a pod's deletion to the next training step, beside torchrun in the same manifest. It needs root."""

import json
import os
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from typing import Any

from measure import PROGRAMS, figure, table, wait_until, workplace
from warm_start import OWN_STORE, steps

import kube  # isort: skip

ROUNDS = int(os.environ.get("ROUNDS", 3))
PATIENCE = 120
seconds: dict[tuple[str, int], list[float]] = defaultdict(list)


def manifest(place: Any, launcher: str, name: str) -> str:
    pod = kube.pod_spec(place.dir) | {"subdomain": name, "restartPolicy": "Never"}
    flags = [
        "--nnodes=2",
        "--max-restarts=3",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={name}-0.{name}",
    ]
    # torchrun would announce a name that other pods cannot resolve, and would not know itself by the endpoint's.
    own = f"--local-addr=$HOSTNAME.{name} --rdzv-conf=is_host=$$((JOB_COMPLETION_INDEX == 0))"
    command = ["sh", "-c", f'exec {launcher} "$@" {own} tiny.py', "sh", *flags]
    variables = {"RANKRUN_TOKEN": name} | (OWN_STORE if launcher == "torchrun" else {})
    pod["containers"][0] |= {"image": kube.IMAGE, "command": command, "workingDir": "/data"}
    pod["containers"][0]["env"] += [{"name": key, "value": it} for key, it in variables.items()]
    job = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimit": 7}
    job |= {"podReplacementPolicy": "Failed", "template": {"spec": pod}}
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {"job-name": name},
    }
    objects = [("v1", "Service", service), ("batch/v1", "Job", job)]
    return "".join(
        json.dumps({"apiVersion": api, "kind": kind, "metadata": {"name": name}, "spec": spec})
        for api, kind, spec in objects
    )


def trial(cluster: Any, launcher: str, index: int, name: str) -> None:
    with workplace() as place:
        for program in ("tiny.py", "steps.py"):
            shutil.copy(PROGRAMS / program, place.dir)

        def starts() -> list[float]:
            time.sleep(0.5)
            return [when for step, when in steps(place) if step == 0]

        cluster.kubectl("create", "--filename=-", text=manifest(place, launcher, name))
        before = len(wait_until(starts, "training"))
        selector = f"--selector=job-name={name},batch.kubernetes.io/job-completion-index={index}"
        deleted = time.time()
        cluster.kubectl("delete", "pods", selector, "--wait=false")
        try:
            again = wait_until(lambda: starts()[before:], "the next step", PATIENCE)
            seconds[launcher, index].append(again[0] - deleted)
        except AssertionError:
            print(
                cluster.kubectl("logs", f"--selector=job-name={name}", check=False), file=sys.stderr
            )
        print(launcher, index, seconds[launcher, index], file=sys.stderr)
        cluster.kubectl("delete", "job", name, "--cascade=foreground")


if lack := kube.missing():
    sys.exit(f"this benchmark needs {lack}")
LAUNCHERS = ["rankrun", "torchrun"]
with tempfile.TemporaryDirectory() as folder, kube.Kube(folder) as cluster:
    for number in range(ROUNDS):
        for index in (1, 0):
            for launcher in LAUNCHERS:
                trial(cluster, launcher, index, f"{launcher}{number}{index}")
table(
    ["Deleted", *LAUNCHERS],
    [
        [f"Pod {index}"]
        + [
            f"{figure(seconds[who, index], 's')}, {len(seconds[who, index])} of {ROUNDS}"
            for who in LAUNCHERS
        ]
        for index in (1, 0)
    ],
)
