"""Jobs on a real Kubernetes cluster, from a machine that shares no files with their pods."""

import json
import re
import shutil
import tempfile

import pytest
import yaml

import kube
from harness import ROOT, lacking, wait_until

# It fails on the rank that /data/fail names, and ends when /data/finish exists.
STEPS = """
    echo "up $RANK/$WORLD_SIZE attempt $TORCHELASTIC_RESTART_COUNT in $PWD"
    until [ -e /data/finish ]; do
        if [ "$(cat /data/fail 2>/dev/null)" = "$RANK" ]; then echo "broken on purpose" >&2; exit 7; fi
        sleep 0.1
    done
    echo "done $RANK"
"""

# Each step adds the sum over the ranks to a weight, so a step that is lost or repeated shows in it.
TRAINING = """
    import os, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    state = {"step": 0, "weight": torch.zeros(1)}
    if path := os.environ.get("RANKRUN_CHECKPOINT"):
        state = torch.load(path)
    print("from", state["step"], "in attempt", os.environ["TORCHELASTIC_RESTART_COUNT"])
    os.makedirs("out", exist_ok=True)
    while True:
        gradient = torch.tensor([dist.get_rank() + 1.0, os.path.exists("finish")])
        dist.all_reduce(gradient)
        if gradient[1]:
            break
        state = {"step": state["step"] + 1, "weight": state["weight"] + gradient[0]}
        if dist.get_rank() == 0 and state["step"] % 10 == 0:
            torch.save(state, f"out/step-{state['step']}.pt")
        print("step", state["step"], "loss 1.0")
        time.sleep(0.05)
    assert state["weight"] == 3 * state["step"]
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def booted():
    if lack := kube.missing():
        lacking(f"{lack} for Kubernetes")
    with tempfile.TemporaryDirectory(prefix="kube-") as folder, kube.Kube(folder) as cluster:
        yield cluster


@pytest.fixture
def cluster(booted):
    yield booted
    # pytest shows this if the test has failed.
    print(booted.kubectl("get", "nodes,jobs,pods", "--output=wide"))
    booted.restore()


class Job:
    def __init__(self, rankrun):
        self.rankrun, self.cluster, self.data = rankrun, rankrun.cluster, rankrun.dir / "data"
        self.data.mkdir()
        self.pod, self.id = kube.pod_spec(self.data), None
        if self.cluster:
            rankrun.env |= self.cluster.env
            rankrun.env["PATH"] = f"{self.cluster.kubectl_dir}:{rankrun.env['PATH']}"

    def __call__(self, *words, **options):
        return self.rankrun(*words, on=self.cluster and "login", **options)

    def start(self, *words):
        return self.rankrun.start(*words, on="login")

    def json(self, command, *words):
        return json.loads(self(command, "--json", *words).out)

    def write(self, more="", **keys):
        self.rankrun.write("data/steps.sh", STEPS)
        self.rankrun.write("data/train.py", TRAINING)
        self.rankrun.write("base.yaml", yaml.safe_dump({
            "nodes": 2,
            "procs_per_node": 1,
            "command": ["sh", "/data/steps.sh"],
            "kubernetes": {"image": kube.IMAGE, "pod": self.pod} | keys,
        }, width=999))  # fmt: skip
        self.rankrun.write("job.yaml", f"extends: base.yaml\n{more}")
        return self

    def submit(self, *words, **options):
        self.id = json.loads(self("submit", "--json", "job.yaml", *words, **options).out)["job_id"]
        return self

    def manifests(self, *words, **options):
        shown = self("submit", "--dry-run", "job.yaml", *words, **options).out
        return list(yaml.safe_load_all(shown))

    def await_log(self, text, count=2):
        def logs():
            return self("logs", "--attempt=all", code=None).out

        printed = wait_until(lambda: (found := logs()).count(text) >= count and found, repr(text))
        # A container can print before its kubelet has reported that it runs.
        pending = [f"--selector=rankrun/job={self.id}", "--field-selector=status.phase=Pending"]
        wait_until(lambda: not self.cluster.get("pods", *pending), "the pods' status")
        return printed

    def await_reason(self, text):
        def reason():
            return self.json("status").get("queue", {}).get("reason") or ""

        wait_until(lambda: text in reason(), repr(text))

    def pod_at(self, index):
        pods = self.cluster.get(
            "pods", f"--selector=batch.kubernetes.io/job-completion-index={index}"
        )
        is_ours = [pod for pod in pods if pod["spec"]["hostname"] == f"{self.id}-{index}"]
        return max(is_ours, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def delete_pod(self, index):
        self.cluster.kubectl(
            "delete", "pod", self.pod_at(index)["metadata"]["name"], "--wait=false"
        )

    def finish(self):
        (self.data / "finish").touch()
        self("wait")

    def conditions(self):
        (job,) = self.cluster.get("jobs", f"--field-selector=metadata.name={self.id}")
        return {condition["type"] for condition in job["status"].get("conditions", [])}

    def await_nothing_left(self):
        kinds, label = "jobs,pods,services,secrets,configmaps", f"--selector=rankrun/job={self.id}"
        wait_until(lambda: not self.cluster.get(kinds, label), "the job's objects to go")


@pytest.fixture
def job(rankrun, cluster):
    return Job(rankrun)


@pytest.fixture
def offline(rankrun):
    """For what needs no cluster. It has no kubectl."""
    rankrun.env["PATH"] = str(rankrun.dir)
    return Job(rankrun)


def test_a_job_is_watched_and_reached_from_afar(job):
    job.pod["containers"][0]["env"].append({"name": "WANDB_API_KEY", "value": "${WANDB_API_KEY}"})
    secrets = {"HF_TOKEN": "hf_0123456789$(x)", "WANDB_API_KEY": "0123456789abcdef"}
    more = "name: My Job_1\nenv: {HF_TOKEN: '${HF_TOKEN}', TEXT: '$$(HOME) \"a\"'}"
    job.write(more, shm_size="48MiB", labels={"team": 7}).submit(env=secrets)
    assert "up 1/2 attempt 0 in /app" in job.await_log("up ")
    status = job.json("status", job.id)
    assert (status["state"], status["job_id"]) == ("running", job.id)
    assert [rank["host"] for rank in status["ranks"]] == [f"{job.id}-0", f"{job.id}-1"]
    assert job.id in job("list").out
    for shown in (job("status"), job("report", "--output=-")):
        assert f"as job {job.id}" in shown.out
    assert {job.pod_at(index)["spec"]["nodeName"] for index in (0, 1)} == {"n1", "n2"}
    assert job.pod_at(1)["metadata"]["labels"]["team"] == "7"

    script = 'echo "$RANK $TEXT $HF_TOKEN $WANDB_API_KEY"; df -m --output=size /dev/shm; exit 3'
    said = job("exec", "--rank=1", "--", "sh", "-c", script, code=3).out
    assert said.split() == ["1", "$(HOME)", '"a"', *secrets.values(), "1M-blocks", "48"]
    assert job("exec", "--all", "--", "hostname").out.count(job.id) == 2
    public = job.cluster.kubectl("get", "jobs,pods,configmaps", "--output=json")
    stored = "".join(path.read_text(errors="replace") for path in job.rankrun.runs.rglob("*.*"))
    assert not [value for value in secrets.values() if value in public + stored]

    job("restart")
    job.await_log("up ", 4)
    assert len(job.json("stacks")["ranks"]) == 2
    job.finish()
    assert "done 1" in job("logs").out
    assert "Complete" in job.conditions()
    job.cluster.kubectl("delete", "job", job.id)
    job.await_nothing_left()
    assert job.json("status")["state"] == "succeeded"


def test_k4_the_cause_and_the_logs_outlast_the_pods(job):
    job.write().rankrun.write("data/fail", "1")
    job.submit()
    wait_until(lambda: "Failed" in job.conditions(), "the Job to fail")
    for pod in job.cluster.get("pods", f"--selector=job-name={job.id}"):
        ended = pod["status"]["containerStatuses"][0]["state"]["terminated"]
        assert json.loads(ended["message"])["cause"]["rank"] == 1
    printed = job.cluster.kubectl("logs", job.pod_at(0)["metadata"]["name"], "--container=rankrun")
    hint = re.search(r"logs: +rankrun (.*)", printed)[1]
    assert "broken on purpose" in job(*hint.split()).out
    assert job.json("why")["host"] == f"{job.id}-1"
    job("wait", code=7)


def test_follow_shows_all_output_and_gives_the_exit_status(job):
    job.write("command: [sh, -c, 'seq 300000; exit $$((RANK * 5))']")
    said = job("submit", "--follow", "job.yaml", code=5)
    assert sum(line.endswith("300000") for line in said.out.splitlines()) >= 1
    assert len(job("logs", "--rank=1").out.split()) == 300000
    assert "rank 1 on" in said.err


def test_stop_keeps_the_record_and_removes_the_job(job):
    job.write("restart: {max: 2}").submit().await_log("up ")
    assert "has stopped" in job("stop").out
    job.await_nothing_left()
    assert "`rankrun stop`" in job.json("why")["what"]
    assert [rank["state"] for rank in job.json("status")["ranks"]] == ["stopped"] * 2


def test_k1_k2_k7_training_goes_on_when_each_pod_is_deleted_in_turn(job):
    job.write("command: [python, train.py]\nworkdir: /data\ncheckpoints: out\nrestart: {max: 1}")
    job.submit()
    for attempt, index in enumerate([1, 0, None]):
        job.await_log(f"in attempt {attempt}")
        saved = len(list(job.data.glob("out/*")))
        wait_until(lambda n=saved: len(list(job.data.glob("out/*"))) > n + 1, "a checkpoint")
        if index is not None:
            job.delete_pod(index)
    job.finish()
    starts = re.findall(r"from (\d+)", job("logs", "--attempt=all", "--rank=0").out)
    assert 0 == int(starts[0]) < int(starts[1]) < int(starts[2])
    (events,) = job.rankrun.runs.glob("*/events.jsonl")
    decided = [line for line in events.read_text().splitlines() if '"restart_decided"' in line]
    budget = json.loads(decided[-1])["budget"]
    assert (job.json("status")["attempt"], budget["restarts"]) == (2, 2)
    assert budget["free_restart_used"] == [f"{job.id}-0", f"{job.id}-1"]


@pytest.mark.parametrize("index", [0, 1])
def test_k2_training_goes_on_when_a_node_is_lost(job, index):
    more = "command: [python, train.py]\nworkdir: /data\ncheckpoints: out\nrun_dir: run"
    job.write(
        f"{more}\nrestart: {{max: 1, node_timeout: 30s}}\nhooks: {{once: echo once >>once}}"
    ).submit()
    wait_until(lambda: len(list(job.data.glob("out/*"))) > 1, "a checkpoint")
    node = job.pod_at(index)["spec"]["nodeName"]
    job.cluster.power_off(node)
    job.cluster.kubectl("delete", "node", node)
    wait_until(lambda: (job.data / "run/logs/attempt-1").exists(), "the next attempt")
    assert "from 0 in attempt 1" not in job.await_log("in attempt 1")
    job.finish()
    assert (job.data / "once").read_text() == "once\n"
    assert json.loads((job.data / "run/summary.json").read_text())["attempts"] == 2


def test_a_job_of_one_pod_is_replaced_within_its_budget(job):
    more = "nodes: 1\nrestart: {max: 1}\ndirs: {clean: /data/out}"
    job.write(more).submit().await_log("attempt 0", 1)
    kept = job.rankrun.write("data/out/saved", "")
    job.delete_pod(0)
    job.await_log("attempt 1", 1)
    assert kept.exists()
    job.delete_pod(0)
    job("wait", code=None)
    assert "Failed" in job.conditions()


@pytest.mark.parametrize("index", [0, 1])
def test_k3_without_restarts_the_deleted_pod_is_named(job, index):
    job.write().submit().await_log("up ")
    job.delete_pod(index)
    assert job("wait", code=None).code
    cause = job.json("why")
    assert cause["host"] == f"{job.id}-{index}" and cause["host"] in cause["what"]
    assert job.json("status")["attempt"] == 0


def test_k3_a_deleted_job_is_no_pods_fault(job):
    job.write("restart: {max: 2}").submit().await_log("up ")
    job.cluster.kubectl("delete", "job", job.id)
    job("wait", code=143)
    assert (job.json("why")["kind"], job.json("why")["host"]) == ("cancelled", None)
    job.await_nothing_left()


def test_k5_the_job_completes_while_a_spare_is_still_missing(job):
    job.write("nodes: 1\nrestart: {max: 1, spares: 1}").submit().await_log("up ", 1)
    wait_until(lambda: job.pod_at(1)["status"]["phase"] == "Running", "the spare")
    job.delete_pod(1)
    job.finish()
    assert "Complete" in job.conditions()


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"image": "localhost/absent:1"}, "cannot be pulled"),
        ({"gpus_per_node": 8}, "Insufficient nvidia.com/gpu"),
        ({"rankrun": "/no/rankrun"}, "rankrun does not start"),
    ],
    ids=["image", "unschedulable", "no-rankrun"],
)
def test_what_keeps_a_pod_from_starting_is_its_cause(job, keys, reason):
    job.write(**keys).submit().await_reason(reason)
    assert reason in job.json("why")["what"]
    assert "was pending" in job("stop").out
    assert reason in job("why").out
    job.await_nothing_left()


def test_a_suspended_job_is_pending_and_a_refused_one_leaves_nothing(job):
    job.write(job={"suspend": True}).submit().await_reason("suspended")
    job("stop")
    job.pod["restartPolicy"] = "Sometimes"
    assert "restartPolicy" in job.write()("submit", "job.yaml", code=2).err
    assert len(job.json("list")["runs"]) == 1


def test_a_cluster_that_does_not_answer_ends_no_run(job):
    job.write().submit().await_log("up ")
    config = (job.cluster.dir / "etc/kubeconfig").read_text().replace(":6443", ":6444")
    elsewhere = {"KUBECONFIG": job.rankrun.write("kubeconfig", config)}
    said = job("status", "--json", env=elsewhere)
    assert json.loads(said.out)["state"] == "unconfirmed" and "kubectl" in said.err
    job.finish()


def test_k8_a_container_that_the_kernel_kills_is_host_oom(job):
    """This cluster has no memory controller, so the test kills the container and sets the reason."""
    job.write().submit().await_log("up ")
    pod = job.pod_at(1)
    container = pod["status"]["containerStatuses"][0]["containerID"].split("/")[-1]
    ctr = kube.DEV / "containerd/usr/bin/ctr"
    kill = ["--namespace=k8s.io", "tasks", "kill", "--signal=KILL", container]
    job.cluster.run(pod["spec"]["nodeName"], ctr, *kill)
    wait_until(lambda: "Failed" in job.conditions(), "the Job to fail")
    reason = "/status/containerStatuses/0/state/terminated/reason"
    patch = json.dumps([{"op": "replace", "path": reason, "value": "OOMKilled"}])
    # Its kubelet would put the true reason back.
    job.cluster.power_off(pod["spec"]["nodeName"])
    name = pod["metadata"]["name"]
    job.cluster.kubectl("patch", "pod", name, "--subresource=status", "--type=json", "-p", patch)
    cause = job.json("why")
    assert (cause["kind"], cause["host"]) == ("host_oom", f"{job.id}-1")


ROLES = """
workdir: /data
nodes: 1
restart: {max: 1}
roles:
  prepare: {beside: server, command: [sh, -c, "echo prepared >>prepared"]}
  server:
    service: true
    ports: [http]
    command: [python3, actor.py, serve]
    ready: {http: /health}
  trainer:
    nodes: 2
    needs: [server, prepare]
    command: [sh, -c, 'echo "up $$TORCHELASTIC_RESTART_COUNT"; exec python3 actor.py call {server.url.http}']
"""


def test_roles_run_as_one_job_for_each_set_of_nodes(job):
    shutil.copy(ROOT / "tests/roles/actor.py", job.data)
    job.write(ROLES).submit().await_log("up 0")
    sizes = [each["spec"]["completions"] for each in job.cluster.get("jobs") if job.id in str(each)]
    assert sizes == [1, 2]
    assert (
        job("exec", "--role=trainer", "--rank=1", "--", "hostname").out == f"{job.id}-trainer1-1\n"
    )
    job.delete_pod(0)
    job.await_log("up 1")
    job.finish()
    assert (job.data / "prepared").read_text() == "prepared\n"
    wait_until(
        lambda: not job.cluster.get("pods", "--field-selector=status.phase=Running"), "the end"
    )


def test_a_sweep_is_one_job_for_each_run(job):
    job.write("nodes: 1\ncommand: [echo, 'rate ${LR}']")
    job("submit", "--follow", "job.yaml", "--sweep=LR=1,2")
    runs = job.json("status")["runs"]
    assert [job("logs", run["id"], "--rank=0").out for run in runs] == ["rate 1\n", "rate 2\n"]


def test_k2_k4_k6_with_the_manuals_own_manifest(job):
    page = (ROOT / "docs/kubernetes.md").read_text()
    service, train = yaml.safe_load_all(re.findall(r"```yaml\n(apiVersion.*?)```", page, re.S)[0])
    spec, (ours,) = train["spec"]["template"]["spec"], job.pod["containers"]
    (container,) = spec["containers"]
    command = [
        word.replace("gpu", "1").replace("train.py", "/data/a.py") for word in container["command"]
    ]
    container |= ours | {"env": container["env"] + ours["env"], "name": container["name"]}
    container |= {"image": kube.IMAGE, "resources": {}, "command": command}
    spec["volumes"], job.id = job.pod["volumes"], "train"
    job.write().rankrun.write("data/a.py", "import os; os.execvp('sh', ['sh', '/data/steps.sh'])")
    job.cluster.kubectl("create", "secret", "generic", "train", "--from-literal=token=0123456789")
    job.cluster.kubectl("create", "--filename=-", text=yaml.safe_dump_all([service, train]))

    def printed():
        words = ["logs", "--prefix", "--tail=-1", "-l", "job-name=train"]
        return job.cluster.kubectl(*words, check=False)

    wait_until(lambda: printed().count("attempt 0") == 2, "the ranks")
    job.delete_pod(0)
    wait_until(lambda: printed().count("attempt 1") == 2, "the next attempt")
    recorded = ["exec", job.pod_at(0)["metadata"]["name"], "--", "sh", "-c"]
    stored = json.loads(
        job.cluster.kubectl(*recorded, "cat ~/.local/state/rankrun/runs/*/job.json")
    )
    assert stored["job"]["stop"]["grace"]["secs"] == 25
    job.rankrun.write("data/fail", "0")
    wait_until(lambda: "Failed" in job.conditions(), "the Job to fail")
    assert "restart 3 of 3" in printed() and "up 0/2 attempt 4" not in printed()
    assert "logs:  kubectl logs --prefix --tail=-1 -l job-name=train" in printed()


def test_k6_k7_the_policies_follow_the_job_file(offline):
    more = "nodes: 4\nrestart: {max: 3}\nstop: {grace: 2m}\nenv: {HF_TOKEN: '${HF_TOKEN}'}"
    offline.write(more, gpus_per_node=8, rankrun="/opt/$$(x)/rankrun")
    manifests = offline.manifests(env={"HF_TOKEN": "hf_0123456789"})
    assert [each["kind"] for each in manifests] == ["Job", "Service", "Secret", "ConfigMap"]
    assert "hf_0123456789" not in str(manifests)
    assert manifests[2]["stringData"].keys() == {"HF_TOKEN", "RANKRUN_TOKEN"}
    spec = manifests[0]["spec"]
    assert (spec["completions"], spec["backoffLimit"], spec["podReplacementPolicy"]) == (
        4,
        15,
        "Failed",
    )
    pod = spec["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] == 135
    assert pod["containers"][0]["resources"] == {"limits": {"nvidia.com/gpu": 8}}
    assert pod["containers"][0]["command"][0] == "/opt/$$(x)/rankrun"


def test_the_pods_keys_keep_their_types(offline):
    offline.rankrun.write(
        "job.yaml",
        """
        command: [train]
        kubernetes:
          image: x
          pod:
            hostNetwork: true
            priority: ${P:-5}
            nodeSelector: {rack: 7, fast: true}
            volumes: [{name: keys, secret: {secretName: "1", defaultMode: 0400}}]
        """,
    )
    pod = offline.manifests()[0]["spec"]["template"]["spec"]
    assert (pod["priority"], pod["nodeSelector"]) == (5, {"rack": "7", "fast": "true"})
    assert pod["volumes"][-1]["secret"] == {"secretName": "1", "defaultMode": 0o400}
    assert pod["dnsPolicy"] == "ClusterFirstWithHostNet"


def test_a_file_for_both_schedulers_chooses_by_a_flag(offline):
    offline.write("slurm: {partition: main}")
    assert "--scheduler" in offline("submit", "--dry-run", "job.yaml", code=2).err
    assert offline.manifests("--scheduler=kubernetes")[0]["kind"] == "Job"
    script = offline("submit", "--dry-run", "--scheduler=slurm", "job.yaml").out
    assert "#SBATCH --partition=main" in script


@pytest.mark.parametrize(
    ("more", "words", "said"),
    [
        ("launcher: mpi", [], "mpirun cannot reach pods"),
        ("", ["--set=kubernetes.image="], "kubernetes.image is missing"),
        ("", ["--scheduler=kubernetes", "--time=5"], "--time is an option of sbatch"),
        ("", ["--scheduler=lsf"], "not slurm or kubernetes"),
        ("", ["--sweep=A=1,2", "--sweep-limit=1"], "no sweep limit"),
        ("kubernetes: {labels: {a: '${HF_TOKEN}'}}", [], "a secret would be visible"),
        ("kubernetes: {pod: {containers: [{image: x}]}}", [], "each container needs a name"),
        ("kubernetes: {pod: {a: {b: 1, b: 2}}}", [], "already given"),
    ],
)
def test_what_kubernetes_cannot_do_is_refused(offline, more, words, said):
    env = {"HF_TOKEN": "hf_0123456789"}
    offline.write(more)
    assert said in offline("submit", "--dry-run", "job.yaml", *words, env=env, code=2).err


def test_the_manuals_job_file(offline):
    page = (ROOT / "docs/kubernetes.md").read_text()
    offline.rankrun.write("job.yaml", re.findall(r"```yaml\n(.*?)```", page, re.S)[0])
    assert "0 warnings" in offline("check", "job.yaml").out
    assert len(offline.json("plan", "job.yaml")["ranks"]) == 16
    assert "cannot run kubectl" in offline("submit", "job.yaml", code=None).err
