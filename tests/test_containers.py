"""Jobs in an image that lacks rankrun: real Apptainer, and a stand-in for Pyxis."""

import re
import shutil
import signal
import subprocess

import pytest

from harness import BINARY, dev_tool, wait_until
from jobs import job, step_log, submit

JOB = """
    workdir: work
    container: {image: "${IMAGE}", mounts: ["../data:/data:ro"], options: [--no-privs]}
    command: [sh, -c, 'echo $(cat /etc/image /data/file) $RANK $HOOKED "$ODD" >out/$RANK']
    dirs: {create: [out, "${LOCAL}/made"]}
    hooks:
      before: export HOOKED=$(cat /etc/image)
      once: echo x >/data/file || echo read-only; ls -d $RANKRUN_RUN_DIR
"""
ODD = "$(id) `id` $HOME"


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """Has sh, cat, ls, sleep and the C library. It lacks bash and Python."""
    root = tmp_path_factory.mktemp("image") / "root"
    programs = ["/bin/sh", "/bin/cat", "/bin/ls", "/bin/sleep"]
    libraries = re.findall(
        r"\s(/\S+) \(", subprocess.getoutput(f"ldd {BINARY} {' '.join(programs)}")
    )
    for folder in ("etc", "proc", "sys", "dev", "tmp", "var/tmp"):
        (root / folder).mkdir(parents=True)
    for path in {*programs, *libraries}:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    (root / "etc/image").write_text("inside\n")
    sif = root.with_name("small.sif")
    path = {"PATH": f"{dev_tool('tools/bin/apptainer').parent}:/usr/bin:/bin"}
    subprocess.run(["apptainer", "-q", "build", sif, root], env=path, check=True)
    return sif


@pytest.fixture
def contained(rankrun, cluster, image):
    rankrun.write("data/file", "data")
    (rankrun.dir / "work").mkdir()
    rankrun.env["PATH"] += f":{dev_tool('tools/bin')}"
    job(rankrun, JOB)
    return ["job.yaml", f"IMAGE={image}", f"LOCAL={cluster.local}/{rankrun.mark}", f"ODD={ODD}"]


@pytest.mark.parametrize("way", ["here", "ssh", "mpirun", "slurm", "mpi"])
def test_set_up_and_ranks_run_inside_the_image(rankrun, cluster, contained, way):
    if way == "here":
        rankrun("run", *contained, "--nproc-per-node=2", on="n2")
    elif way in ("ssh", "mpirun"):
        launcher = "mpi" if way == "mpirun" else "torch"
        rankrun("run", *contained, "--hosts=n1,n2", "--launcher", launcher, on="login")
    else:
        submit(rankrun, *contained, "--nodes=2", *["--launcher=mpi"] * (way == "mpi"))
    assert (rankrun.dir / "work/out/1").read_text() == f"inside data 1 inside {ODD}\n"
    assert step_log(rankrun, "hooks.once").endswith(f"read-only\n{rankrun.run_dir}\n")
    assert cluster.run("n2", "ls", cluster.local / rankrun.mark) == "made\n"
    rankrun.await_no_survivor()


def test_a_signal_reaches_ranks_in_a_container(rankrun, contained):
    command = "command=[sh, -c, 'echo ready; exec sleep 999']"
    started = rankrun.start("run", *contained, "--set", command, on="n1").await_text("ready\n")
    started.signal(signal.SIGTERM)
    started.wait(143)
    rankrun.await_no_survivor()


def test_a_missing_image_or_runtime_is_named(rankrun, contained):
    done = rankrun("run", *contained, "IMAGE=gone.sif", "--hosts=n1", on="login", code=125)
    assert "gone.sif" in "".join(rankrun.cause["evidence"]), done.err
    assert "apptainer" in rankrun("run", *contained, env={"PATH": "/bin"}, code=2).err


@pytest.fixture
def pyxis(rankrun, contained):
    """The stand-in notes Pyxis's options, and runs the real srun without them. As under Enroot, the
    tasks of each container get a `TMPDIR` of their own."""
    rankrun.write(
        "bin/srun",
        f"""
        #!/bin/bash
        [ "$1" != --help ] || exec echo "  --container-image=[USER@][REGISTRY#]IMAGE[:TAG]|PATH"
        for word; do
            case $word in
            --container-*) echo "$word" >>{rankrun.dir}/pyxis; inside=1 ;;
            {BINARY}) words+=(${{inside:+{rankrun.dir}/bin/inside}} "$word") ;;
            *) words+=("$word") ;;
            esac
        done
        exec /usr/bin/srun "${{words[@]}}"
        """,
    )
    private = 'mount -t tmpfs tmpfs "$TMPDIR" && exec "$@"'
    rankrun.write("bin/inside", f"#!/bin/sh\nexec unshare --mount sh -c '{private}' sh \"$@\"")
    (rankrun.dir / "tmp").mkdir()
    rankrun.env |= {
        "PATH": f"{rankrun.dir}/bin:{rankrun.env['PATH']}",
        "TMPDIR": rankrun.dir / "tmp",
    }
    sets = ["--set=hooks=null", "--set=container.options=[]", "--set=checks.skip=all"]
    return [*contained, "IMAGE=registry.example/team/torch:25.01", *sets]


NVIDIA = "--set=command=[sh, -c, 'echo $NVIDIA_VISIBLE_DEVICES $NVIDIA_DRIVER_CAPABILITIES']"


def test_pyxis_is_preferred_where_srun_has_it(rankrun, cluster, pyxis):
    """The nodes' GPUs are not NVIDIA's, whose variables would stop the container."""
    submit(rankrun, *pyxis, NVIDIA, "--nodes=1", "--gpus-per-node=1")
    image, mounts, workdir = (rankrun.dir / "pyxis").read_text().splitlines()
    assert image == "--container-image=registry.example#team/torch:25.01"
    assert workdir == f"--container-workdir={rankrun.dir}/work"
    same = [BINARY, rankrun.dir / "work", rankrun.runs, cluster.local / rankrun.mark / "made"]
    expected = {f"{path}:{path}" for path in same} | {f"{rankrun.dir}/work/../data:/data:ro"}
    assert set(mounts.removeprefix("--container-mounts=").split(",")) == expected
    assert rankrun.log(0) == "\n"


def test_pyxis_gets_nvidias_driver_where_the_nodes_have_it(rankrun, cluster, pyxis, gpus):
    salloc = ["salloc", "-N2", "--gpus-per-node=1", "rankrun", "run"]
    rankrun.spawn(*salloc, *pyxis, NVIDIA, on="login").wait()
    assert rankrun.log(1) == "all all\n"


def test_mpi_ranks_reuse_the_image_and_reach_the_heartbeat(rankrun, cluster, pyxis):
    rank = "--set=command=[sh, -c, 'touch -c $RANKRUN_HEARTBEAT; ls $RANKRUN_HEARTBEAT']"
    job_id, _ = submit(rankrun, *pyxis, rank, "--nodes=2", "--launcher=mpi")
    options = (rankrun.dir / "pyxis").read_text().splitlines()
    assert [word for word in options if "name" in word] == [f"--container-name={job_id}.1:no_exec"]
    assert rankrun.log(1).endswith("/heartbeat\n")


@pytest.mark.parametrize("way", ["here", "ssh", "slurm", "pyxis"])
def test_the_hosts_python_stays_out(rankrun, cluster, contained, way, request):
    words = request.getfixturevalue("pyxis") if way == "pyxis" else contained
    show = "echo $PYTHONPATH ${PYTHONHOME}${VIRTUAL_ENV}${CONDA_PREFIX}- $PYTHONNOUSERSITE"
    rankrun.write("work/show.sh", show)
    (rankrun.dir / "home/.local/lib").mkdir(parents=True)
    kept = f"{rankrun.dir}/work/src:/data/lib:relative"
    env = {"PYTHONPATH": f"/opt/site-packages:{kept}", "HOME": rankrun.dir / "home"}
    env |= dict.fromkeys(["PYTHONHOME", "VIRTUAL_ENV", "CONDA_PREFIX"], "/opt/host")
    words = [*words, "--set=command=[sh, show.sh]"]
    if way in ("here", "ssh"):
        hosts = ["--hosts=n1", "--set=forward_env=*"] * (way == "ssh")
        rankrun("run", *words, *hosts, on="login", env=env)
    else:
        submit(rankrun, *words, "--nodes=2", env=env)
    # An ssh host has a home of its own.
    assert rankrun.log(0).startswith(f"{kept} -" + " 1" * (way != "ssh"))


@pytest.mark.parametrize("way", ["ssh", "slurm"])
def test_exec_enters_the_ranks_container(rankrun, cluster, contained, way):
    words = [*contained, "--set=command=[sh, -c, 'echo up; sleep 999']", "--nnodes=2"]
    rankrun.start(*(["run", "--hosts=n1,n2"] if way == "ssh" else ["submit"]), *words, on="login")
    wait_until(lambda: rankrun.log(1), "the ranks")
    show = ["sh", "-c", "echo $(cat /etc/image /data/file) $RANK $HOOKED $PWD"]
    said = rankrun("exec", "--rank=1", "--", *show, on="login").out
    assert said == f"inside data 1 inside {rankrun.dir}/work\n"


@pytest.mark.parametrize("way", ["here", "slurm"])
def test_one_role_has_an_image_and_another_has_none(rankrun, contained, image, way):
    roles = f"""
        roles:
          inside:
            service: true
            container: {{image: {image}, options: [--no-privs]}}
            command: [sh, -c, 'cat /etc/image >$RANKRUN_RUN_DIR/image; exec sleep 999']
            ready: {{run: 'test -s $RANKRUN_RUN_DIR/image'}}
          outside: {{needs: [inside], command: [sh, -c, '! test -e /etc/image']}}
    """
    job(rankrun, roles)
    rankrun("run", "job.yaml", on="n2") if way == "here" else submit(rankrun, "job.yaml")
    assert (rankrun.run_dir / "image").read_text() == "inside\n"
    rankrun.await_no_survivor()
