"""A torchrun command means the same under rankrun. The real torchrun is the reference."""

import json
import re
import shutil
import socket
import subprocess
import sys

import pytest

from harness import BINARY, PYTHON_BIN

TORCHRUN = PYTHON_BIN / "torchrun"

REPORT = """
    import json, os, sys
    facts = {"argv": sys.argv, "env": dict(os.environ), "unbuffered": sys.stdout.write_through,
             "python": sys.executable, "name": __name__, "cwd": os.getcwd()}
    with open(os.environ["REPORT_TO"] + os.environ["RANK"], "w") as file:
        json.dump(facts, file)
    print("out", os.environ["RANK"])
    print("err", os.environ["RANK"], file=sys.stderr)
"""
# These name a port, a random id or a temporary folder.
PER_RUN = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def reports(rankrun, launcher, words, env):
    words = [word.replace("PORT", str(free_port())) for word in words]
    rankrun.spawn(launcher, *words, env=env | {"REPORT_TO": "report-"}).wait()
    found = []
    for path in sorted(rankrun.dir.glob("report-*")):
        found.append(json.loads(path.read_text()))
        path.unlink()
    return found


@pytest.mark.parametrize(
    ("line", "env", "fixed"),
    [
        ("--nproc_per 2 t.py -- --r=16 ${local_rank} $local_rank $$x $y -m", {"RANK": "9"}, ""),
        ("-m t --nproc-per-node 3", {"PET_ROLE": "r", "PET_MAX_RESTARTS": "2"}, ""),
        (
            "--master-addr 127.0.0.1 --master_port=PORT --nproc-per-node cpu t.py",
            {"OMP_NUM_THREADS": "3", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"},
            "MASTER_ADDR TORCHELASTIC_RUN_ID",
        ),
        (
            "--rdzv-backend c10d --rdzv-endpoint localhost:0 --rdzv-id j --virtual-local-rank "
            "--nproc-per-node 2 --signals-to-handle SIGTERM,SIGUSR1 t.py ${local_rank}",
            {"CUDA_VISIBLE_DEVICES": "5,3", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
            "TORCHELASTIC_RUN_ID",
        ),
    ],
)
def test_ranks_get_what_torchrun_gives(rankrun, line, env, fixed):
    rankrun.write("t.py", REPORT)
    theirs, ours = (reports(rankrun, tool, line.split(), env) for tool in (TORCHRUN, BINARY))
    assert len(ours) == len(theirs) > 0
    for our, their in zip(ours, theirs, strict=True):
        for facts in (our, their):
            facts["env"] |= {name: bool(facts["env"][name]) for name in PER_RUN - {*fixed.split()}}
            facts["python"] = facts["python"].removesuffix("3")
        assert our == their


def test_every_flag_of_torchrun_is_known(rankrun):
    shown = subprocess.run([TORCHRUN, "--help"], capture_output=True, text=True).stdout
    flags = set(re.findall(r"(?:^  |, )(--?[a-z][\w-]*)", shown, flags=re.M))
    assert len(flags) > 50
    ours = rankrun("--help").out
    for flag in flags:
        assert flag.replace("_", "-") in ours
        answer = rankrun("plan", flag, "1", "t.py", code=None)
        assert "unknown" not in answer.err and "ambiguous" not in answer.err, flag


def log_tree(root):
    (run,) = root.iterdir()
    files = (path for path in run.rglob("*") if path.is_file())
    return run.name.split("_")[0], {
        str(path.relative_to(run)): sorted(path.read_text().splitlines()) for path in files
    }


@pytest.mark.parametrize(
    "flags",
    [
        "--redirects 0:1,1:3 --tee 1:2,2:3",
        "--tee 3 --local-ranks-filter 0,2 --duplicate-stdout-filters 2,x "
        "--log-line-prefix-template ${role_name}/${rank}:",
    ],
)
def test_logs_are_laid_out_as_torchruns(rankrun, flags):
    rankrun.write("t.sh", "#!/bin/sh\necho out $RANK; echo err $RANK >&2")
    seen = []
    for tool in (TORCHRUN, BINARY):
        common = ["--standalone", "--nproc-per-node=3", "--no-python", "--log-dir", tool.name]
        done = rankrun.spawn(tool, *common, *flags.split(), "./t.sh").wait()
        errors = sorted(line for line in done.err.splitlines() if re.search(r"err \d$", line))
        seen.append((sorted(done.out.splitlines()), errors, log_tree(rankrun.dir / tool.name)[1]))
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--rdzv-backend etcd t.py", "--rdzv-backend"),
        ("--logs-specs mine t.py", "--logs-specs"),
        ("--nproc-per-node 0 t.py", "--nproc-per-node"),
        ("--rdzv-conf colour=red t.py", "colour=red"),
        ("--nproc-per-nodes 2 t.py", "--nproc-per-nodes"),
        ("--n 2 t.py", "--nnodes"),
        ("--tee 4 t.py", "--tee"),
        ("--nproc-per-node 2", "script"),
        ("staus --json", "`rankrun status`"),
        ("help logs", "`rankrun --help`"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(rankrun, words, named):
    assert named in rankrun(*words.split(), code=2).err
    assert not rankrun.runs.exists()


def test_a_script_may_be_named_much_like_a_command(rankrun):
    rankrun.write("staus", "print('ran')")
    assert rankrun("staus").out == "ran\n"


def test_run_path_and_python_exec(rankrun):
    script = rankrun.write("t.py", "import sys; print(__name__, sys.argv)")
    assert rankrun("--run-path", script, "a b").out == f"__main__ {[str(script), 'a b']}\n"
    assert rankrun("t.py", "x", env={"PYTHON_EXEC": "echo"}).out == "-u t.py x\n"


def test_the_interpreter_is_rankruns_own_else_the_active_one(rankrun):
    rankrun.write("t.py", "import sys; print(sys.prefix)")
    for name in ("own", "active"):
        rankrun.spawn(sys.executable, "-m", "venv", "--without-pip", name).wait()
    active = {"VIRTUAL_ENV": rankrun.dir / "active"}
    assert rankrun("t.py", env=active).out == f"{rankrun.dir}/active\n"
    installed = shutil.copy(BINARY, rankrun.dir / "own/bin")
    assert rankrun.spawn(installed, "t.py", env=active).wait().out == f"{rankrun.dir}/own\n"


def test_rank_counts_follow_the_cpu_set_and_visible_devices(rankrun):
    rankrun.write("t.py", "")

    def count(*prefix, wanted, **env):
        words = [*prefix, BINARY, "plan", "--json", "--nproc-per-node", wanted, "t.py"]
        return len(json.loads(rankrun.spawn(*words, env=env).wait().out)["ranks"])

    assert count("taskset", "-c", "0", wanted="cpu") == 1
    assert count("taskset", "-c", "0", wanted="auto", CUDA_VISIBLE_DEVICES="") == 1
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    assert "no GPU" in rankrun("--nproc-per-node=gpu", "t.py", env=hidden, code=125).err


def test_auto_says_when_it_finds_no_gpu(rankrun, gpus):
    rankrun.write("job.yaml", "command: ['true']\nprocs_per_node: auto")
    hidden, warning = {"CUDA_VISIBLE_DEVICES": ""}, "warning: no GPU is visible"
    for launch in (["--nproc-per-node=auto", "--no-python", "true"], ["run", "job.yaml"]):
        assert rankrun(*launch, env=hidden).err.count(warning) == 1
        assert warning not in rankrun(*launch).err
    assert warning not in rankrun("--nproc-per-node=cpu", "--no-python", "true", env=hidden).err


def test_arguments_and_variables_that_are_not_utf8_arrive_whole(rankrun):
    odd = "caf\udce9 $(x)\n"
    rankrun("--no-python", "sh", "-c", 'printf %s "$1$ODD"', "sh", odd, env={"ODD": odd})
    assert (rankrun.run_dir / "logs/attempt-0/rank-0.out").read_bytes() == b"caf\xe9 $(x)\n" * 2


@pytest.mark.parametrize("shell", ["bash", "zsh", "tcsh", "fish"])
def test_completions(rankrun, shell):
    assert "nproc-per-node" in rankrun("--print-completion", shell).out
