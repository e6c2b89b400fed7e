"""The examples that have roles, and Ray. Ray runs only inside the cluster."""

import pytest

from harness import ROOT, lacking, wait_until
from jobs import example, submit


@pytest.mark.parametrize("name", ["reinforce/job", "reinforce/trl", "ray/job", "replicas/job"])
def test_each_is_short_and_passes_the_checks(rankrun, name):
    path = ROOT / f"examples/{name}.yaml"
    assert len(path.read_text().splitlines()) <= 40
    assert "0 warnings" in rankrun("check", path).out


def test_trainers_on_two_nodes_learn_from_a_servers_samples(rankrun, cluster):
    hub = pytest.importorskip("huggingface_hub")
    try:
        wanted = ["config.json", "model.safetensors", "tokenizer*", "vocab.json", "merges.txt"]
        model = hub.snapshot_download("distilbert/distilgpt2", allow_patterns=wanted)
    except OSError:
        lacking("a model from Hugging Face")
    job = example(rankrun, "reinforce") / "job.yaml"
    _, output = submit(rankrun, job, f"MODEL={model}", "STEPS=2", "OMP_NUM_THREADS=1")
    assert output.count("POST /generate") == 4 and output.count("POST /weights") == 2
    status = rankrun.json("status", on="login")
    assert status["progress"]["step"] == 2
    assert [(rank["role"], rank["host"]) for rank in status["ranks"]] == [
        ("server", "n1"),
        ("trainer", "n2"),
        ("trainer", "n3"),
    ]


def test_trl_takes_the_planned_flags(rankrun):
    server, trainer = rankrun.json("plan", ROOT / "examples/reinforce/trl.yaml")["roles"]
    assert (len(server["ranks"]), len(trainer["ranks"])) == (1, 16)
    parse = """
        import sys
        from trl.scripts import grpo, vllm_serve
        words = [word if word[0] != "{" else "15000" for word in sys.argv[1:]]
        at = words.index("trl.scripts.grpo")
        vllm_serve.make_parser().parse_args(words[2 : at - 2])
        grpo.make_parser().parse_args(words[at + 1 :])
    """
    words = [word for role in (server, trainer) for word in role["ranks"][0]["argv"]]
    rankrun.spawn("python", rankrun.write("parse.py", parse), *words).wait()


def test_replicas_share_nodes_behind_a_router(rankrun, cluster, gpus):
    _, output = submit(rankrun, example(rankrun, "replicas") / "job.yaml")
    assert all(f"n{node} GPU {gpu} gave 50 answers" in output for node in (1, 2) for gpu in (0, 1))


def test_ray_runs_on_three_nodes_and_leaves_only_its_logs(rankrun, cluster):
    _, output = submit(rankrun, example(rankrun, "ray") / "job.yaml")
    assert "tasks ran on n1 n2 n3" in output
    kept = rankrun.run_dir / "roles/driver-ray/ray/attempt-0"
    assert sorted(path.parent.name for path in kept.glob("*/raylet.out")) == ["n1", "n2", "n3"]
    assert not any("rankrun-ray" in cluster.run(host, "ls", "/tmp") for host in cluster.nodes)
    rankrun.await_no_survivor()


def test_a_dead_raylet_is_the_cause_and_ray_sees_no_mpi(rankrun, cluster):
    driver = """
        import os, time, ray
        ray.init()
        print("workers see", ray.get(ray.remote(lambda: os.environ.get("PMIX_RANK")).remote()))
        time.sleep(999)
    """
    rankrun.write("driver.py", driver)
    options = "[--num-cpus=1, --object-store-memory=100000000]"
    job = f"launcher: {{kind: ray, options: {options}}}\ncommand: driver.py\nforward_env: ['*']"
    rankrun.write("job.yaml", job)
    launcher = rankrun.start("run", "job.yaml", "--hosts=n1,n2", on="login", env={"PMIX_RANK": 0})
    launcher.await_text("workers see None")
    (port,) = [role["ports"]["ray"] for role in rankrun.json("status", on="login")["roles"][:1]]
    stranger = ["ray", "health-check", f"--address=n1:{port}"]
    assert rankrun.spawn(*stranger, on="n2", env={"RAY_AUTH_MODE": "disabled"}).wait(None).code
    rankrun("exec", "--", *stranger, on="login")
    (raylet,) = wait_until(
        lambda: [p for p in cluster.processes("n2") if p.name() == "raylet"], "it"
    )
    raylet.kill()
    launcher.wait(1)
    assert [rankrun.cause[key] for key in ("role", "rank", "host")] == ["main-ray", 1, "n2"]
    rankrun.await_no_survivor()
    assert not any(p.name() in ("raylet", "gcs_server") for p in cluster.processes("n1"))
