"""The job files under examples/, each in the place of a launch script."""

import os
import re
import sysconfig

import pytest

from harness import dev_tool, lacking
from jobs import example, seen, step_log, submit

REPORTING = ["--set", "command=[python, report.py]"]


def losses(log):
    return [float(loss) for loss in re.findall(r"loss:? (\S+)", log)]


@pytest.fixture
def finetune(rankrun, cluster):
    """The Accelerate example, cut down to this cluster. Its hosts reach no package index."""
    folder = example(rankrun, "accelerate-slurm")
    project = "[project]\nname = 'x'\nversion = '0'\noptional-dependencies = {deepspeed = []}"
    (folder / "pyproject.toml").write_text(project)
    rankrun.write("modules/cuda", "#%Module\nsetenv CUDA_HOME /cuda")
    rankrun.env |= {
        "PATH": f"{rankrun.env['PATH']}:{dev_tool('uv/bin')}",
        "PYTHONPATH": sysconfig.get_path("purelib"),
        "UV_PYTHON": os.path.realpath(dev_tool("python/bin/python")),
        "MODULEPATH": rankrun.dir / "modules",
        "RAID_BASE": cluster.local / rankrun.mark[:4],
        "INTERFACE": "eth1",
    }
    sizes = ["--nodes=2", "--partition=main", "--gpus-per-node=1", "--cpus-per-task=8"]
    return [folder / "job.yaml", *sizes, "--nproc-per-node=1", "--set=checks.skip=gpu_memory_used"]


def test_accelerate_fine_tunes_a_model_with_zero3(rankrun, finetune):
    hub = pytest.importorskip("huggingface_hub")
    try:
        wanted = ["config.json", "model.safetensors", "tokenizer*", "vocab.txt"]
        model = hub.snapshot_download(
            "sentence-transformers/all-MiniLM-L6-v2", allow_patterns=wanted
        )
    except OSError:
        lacking("a model from Hugging Face")
    script = finetune[0].with_name("train.py")
    # DeepSpeed's shared-memory all-reduce for CPUs is optional, and a minute of compiling.
    skip = "import deepspeed\ndeepspeed.ops.__compatible_ops__['deepspeed_shm_comm'] = False\n"
    script.write_text(skip + script.read_text())
    submit(rankrun, *finetune, f"MODEL={model}", "TRAIN_ARGS=steps=7 lr=3e-4", "OMP_NUM_THREADS=1")
    assert "DEEPSPEED on 2 ranks" in rankrun.log(0)
    assert losses(rankrun.log(0))[-1] < losses(rankrun.log(0))[0] / 2
    assert len(list(script.parent.glob("checkpoints/final/*/zero_pp_rank_*optim_states.pt"))) == 2


def test_the_accelerate_example_keeps_the_scripts_habits(rankrun, cluster, finetune):
    folder, cache = finetune[0].parent, rankrun.env["RAID_BASE"] / "cache"
    env = {"SBATCH_EXCLUDE": "n1", "DEBUG": "1", "NCCL_BUFFSIZE": "7", "RESUME_RUN_DIR": "old"}
    job_id, output = submit(rankrun, *finetune, *REPORTING, "ACCOUNT=mine", env=env)
    shown, got = rankrun.slurm_job(job_id), seen(rankrun, 1)
    expected = {"JobName": "finetune", "NodeList": "n[2-3]", "Requeue": "0", "Account": "mine"}
    expected |= {"StdErr": f"{folder}/logs/{job_id}.err", "OverSubscribe": "NO"}
    assert {name: shown[name] for name in expected} == expected
    expected = {
        "MASTER_ADDR": cluster.address("n2", 1),
        "ACCELERATE_MAIN_PROCESS_IP": cluster.address("n2", 1),
        "ACCELERATE_MACHINE_RANK": "1",
        "ACCELERATE_NUM_MACHINES": "2",
        "ACCELERATE_NUM_PROCESSES": "2",
        "ACCELERATE_DEEPSPEED_CONFIG_FILE": "deepspeed.json",
        "NCCL_SOCKET_IFNAME": "eth1",
        "NCCL_BUFFSIZE": "7",
        "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "3600",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "TORCH_DISTRIBUTED_DEBUG": "DETAIL",
        "CUDA_HOME": "/cuda",
        "VLLM_CACHE_ROOT": f"{cache}/vllm",
        "TMPDIR": f"{cache}/tmp",
    }
    assert {name: got["env"][name] for name in expected} == expected
    assert got["args"] == ["checkpoint.dir=checkpoints", "resume.run_dir=old"]
    assert got["python"] == f"{folder}/.venv" and "triton" in cluster.run("n3", "ls", cache)
    run = rankrun.run_dir
    assert [path.parent.name for path in run.glob("steps/*/setup.uv.sync.log")] == ["n2"]
    assert re.fullmatch(rf"run_{job_id}_\d{{8}}_\d{{6}}", run.name)
    assert "NCCL_DEBUG=INFO\n" in (run / "env.txt").read_text()
    assert (run / "train_n3.log").read_text() == rankrun.log(1)
    for part in [
        f"Slurm job {job_id} on n2, n3, without n1",
        "DEBUG",
        "the main node is n2, at 10.78",
    ]:
        assert part in output
    assert re.search(rf"succeeded.*run: +{run}.*dirs: +{folder}/checkpoints", output, re.S)


def test_the_accelerate_example_refuses_a_dirty_gpu(rankrun, gpus, finetune):
    # Each host's first process is the shell that booted it.
    gpus.set(0, "n2", used_mb=900, pids="1 896")
    words = [*finetune[:-1], *REPORTING, "--nodelist=n[1-2]"]
    job_id = rankrun.json("submit", *words, on="login")["job_id"]
    assert rankrun.await_job(job_id)["ExitCode"] == "125:0"
    assert (rankrun.cause["kind"], rankrun.cause["host"]) == ("check_failed", "n2")
    assert "pid 1 of root holds 896 MiB: bash -c" in "".join(rankrun.cause["evidence"])
    assert rankrun.summary["attempts"] == 0


def test_the_accelerate_example_has_none_of_the_scripts_faults(rankrun, cluster, finetune):
    def planned(*settings):
        return rankrun.json("plan", finetune[0], *settings)

    assert not any("module" in step["step"] for step in planned("MODULES=")["steps"])
    argv = planned("RESUME_CHECKPOINT=c")["ranks"][0]["argv"]
    assert not any(word.startswith("resume") for word in argv)
    argv = planned("RESUME_CHECKPOINT=c", "RESUME_RUN_DIR=d")["ranks"][0]["argv"]
    assert argv[-2:] == ["resume.run_dir=d", "resume.checkpoint=c"]

    failing = "command=[sh, -c, 'echo $MASTER_ADDR; [ $RANK = 0 ] || exit 3; exec sleep 999']"
    words = [*finetune, "--set", failing, "--launcher=torch", "INTERFACE=absent0"]
    for more in ([], [f"MAIN_IP={cluster.address('n1', 1)}"]):
        job_id, _ = submit(rankrun, *words, *more, state="FAILED")
        assert rankrun.slurm_job(job_id)["ExitCode"] == "3:0"
        assert rankrun.log(1) == cluster.address("n1", len(more)) + "\n"


def test_the_nvshmem_example_runs_where_a_platform_starts_each_node(rankrun, cluster):
    path = example(rankrun, "nvshmem") / "job.yaml"
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "n1", "MASTER_PORT": "23460,23461", "GPUS_PER_NODE": 1}
    nodes = [
        rankrun.start("run", path, "--", "--size", "8", on=host, env=env | {"RANK": rank})
        for rank, host in enumerate(["n1", "n2"])
    ]
    assert "rank 1 got 8 numbers from each of 2 ranks" in nodes[1].wait().out
    for part in ["python all_to_all.py --size 8", "n1:23460", "NVSHMEM is in", "bond0 matches no"]:
        assert part in nodes[0].wait().err


@pytest.mark.parametrize("source", ["NVSHMEM_HOME", "the Python package", "the loader"])
def test_nvshmem_is_found_and_follows_nccls_interface(rankrun, cluster, source):
    path, home = example(rankrun, "nvshmem") / "job.yaml", rankrun.dir / "site/nvidia/nvshmem"
    rankrun.write("site/nvidia/nvshmem/lib/libnvshmem_host.so.3", "")
    # The tests' own interpreter has the real package, which comes with PyTorch.
    env = {
        "PATH": "/usr/bin:/bin",
        "NCCL_SOCKET_IFNAME": "^lo,eth0",
        "NVSHMEM_SYMMETRIC_SIZE": "1G",
    }
    env |= {
        "NVSHMEM_HOME": {"NVSHMEM_HOME": home},
        "the Python package": {"PYTHONPATH": rankrun.dir / "site"},
        "the loader": {"LD_LIBRARY_PATH": f"{home}/lib"},
    }[source]
    words = ["--set", "command=[python3, report.py]", "--nproc-per-node=1", "--", "a b"]
    done = rankrun("run", path, *words, env=env, on="n1")
    assert f"NVSHMEM is in {home}, from {source}" in done.err and "was bond0" in done.err
    expected = {
        "NVSHMEM_DIR": str(home),
        "LD_LIBRARY_PATH": f"{home}/lib",
        "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "eth1",
        "NVSHMEM_BOOTSTRAP": "UID",
        "NVSHMEM_SYMMETRIC_SIZE": "1G",
        "CUDA_DEVICE_MAX_CONNECTIONS": "16",
        "NCCL_DEBUG": "ERROR",
        "PYTHONPATH": f"{env.get('PYTHONPATH', '.')}:{path.parent}/..",
    }
    assert {name: seen(rankrun)["env"][name] for name in expected} == expected
    assert seen(rankrun)["args"] == ["a b"]


def test_the_nvshmem_example_counts_ranks_and_wraps_them(rankrun, gpus):
    def planned(*words, **env):
        return rankrun.json("plan", example_path, *words, env=env)["ranks"]

    example_path = example(rankrun, "nvshmem") / "job.yaml"
    assert len(planned()) == 8 and len(planned(GPUS_PER_NODE=4)) == 4
    assert len(planned("--nproc-per-node=2", GPUS_PER_NODE=4)) == 2
    last = planned(WORLD_SIZE=2, RANK=1, PROFILED=1)[-1]
    assert (last["env"]["MASTER_ADDR"], last["env"]["MASTER_PORT"]) == ("127.0.0.1", "23457")
    assert last["argv"][:4] == ["nsys", "profile", "--trace", "cuda,nvtx"]
    assert last["argv"][-3].endswith("_node1_rank15")
    checked = planned("SANITIZED=1")[0]
    assert checked["argv"][:4] == ["compute-sanitizer", "--tool", "memcheck", "python"]
    assert checked["env"]["PYTORCH_NO_CUDA_MEMORY_CACHING"] == "1"


def test_the_megatron_example_trains_and_resumes(rankrun, cluster):
    folder = example(rankrun, "megatron")
    rankrun.write("data/text.txt", "the quick brown fox " * 20)
    words = [
        folder / "job.yaml",
        f"DATA_PATH={rankrun.dir}/data",
        "OUTPUT_PATH=out",
        "GPUS_PER_NODE=1",
    ]
    submit(rankrun, *words)
    first = losses(rankrun.log(1))
    assert len(first) == 20 and first[-1] < first[0] / 2
    assert step_log(rankrun, "AFTER_SCRIPT", "n2") == "status 0; logs in out/logs/1\n"
    submit(rankrun, *words, "RUN_NUMBER=2", "NUM_NODES=1")
    assert rankrun.log(0).startswith("iteration 21/40")
    assert "lm loss" in rankrun("golden", "extract", folder / "out/tensorboard").out


def test_the_mpi_example_builds_and_runs_in_a_copy(rankrun, cluster):
    folder, scratch = example(rankrun, "mpi-benchmark"), rankrun.dir / "scratch"
    old = rankrun.write("scratch/checkpoints/old", "")
    words = [folder / "job.yaml", f"SCRATCH={scratch}", f"CONDA_ENV={dev_tool('tools')}"]
    words += ["NODES=2", "RANKS_PER_NODE=2", "SIZE=64", "MEMLOCK=max", "EXCLUDE=n[1-1]"]
    job_id, output = submit(rankrun, *words, env={"PYTHONPATH": "/old"})
    copy = scratch / "runs/bench_n2_r2_s64"
    assert rankrun.slurm_job(job_id)["Contiguous"] == "1"
    assert not old.exists() and not (folder / "allreduce").exists()
    for text in (output, (copy / "out.log").read_text()):
        assert "3: sum 10 over 4 ranks" in text
    for part in [f"python is {dev_tool('tools')}/bin/python", "gcc is /", "start: ", "end: "]:
        assert part in output

    (copy / "allreduce").rename(folder / "allreduce")
    submit(
        rankrun, *words, "BUILD=false", *REPORTING, "--gpus-per-node=2", env={"PYTHONPATH": "/old"}
    )
    copy, got = copy.with_name(copy.name + "-2"), seen(rankrun, 3)
    assert (copy / "allreduce").exists() and not list(rankrun.run_dir.glob("steps/*/hooks.once*"))
    expected = {"PYTHONPATH": f"{copy}:{copy}/models:{copy}/utils", "OMPI_MCA_btl": "^openib"}
    expected |= {"SLURM_PROCID": "3", "SLURM_CPUS_PER_TASK": "2", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    assert {name: got["env"].get(name) for name in expected} == expected

    job_id, _ = submit(rankrun, *words, "SIZE=0", state="FAILED")
    assert rankrun.slurm_job(job_id)["ExitCode"] == "2:0"
    assert "SCRATCH" in rankrun("submit", *words, "SCRATCH=", code=2).err
