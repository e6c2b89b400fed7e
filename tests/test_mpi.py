"""A compiled MPI program, through real srun and mpirun."""

import shutil
import subprocess

import pytest

from harness import both_slurms, dev_tool, lacking, named, wait_until

SOURCE = r"""
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Under Slurm 22.05 a rank may leave MPI_Init before another is ready, and its first message then
   crashes that one. Plain srun shows it too, in a few launches of a thousand on a busy machine. */
static void await_the_others(int rank, int size) {
    char name[32];
    sprintf(name, "ready-%d", rank);
    fclose(fopen(name, "w"));
    for (int other = 0; other < size; other++)
        for (sprintf(name, "ready-%d", other); access(name, F_OK);) usleep(1000);
}

int main(int argc, char **argv) {
    int rank, size, sum;
    char host[64];
    const char *fault = argc > 1 ? argv[1] : "";
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    await_the_others(rank, size);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 2 && !strcmp(fault, "exit")) exit(7);
    if (rank == 2 && !strcmp(fault, "leave")) exit(0);
    if (rank == 2 && !strcmp(fault, "crash")) raise(SIGSEGV);
    if (rank == 2 && !strcmp(fault, "abort")) MPI_Abort(MPI_COMM_WORLD, 9);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    gethostname(host, sizeof host);
    printf("%s %d=%s of %d sum %d\n", host, rank, getenv("RANK"), size, sum);
    fflush(stdout);
    if (!strcmp(fault, "wait")) pause();
    return MPI_Finalize();
}
"""
FLAGS = ["--launcher=mpi", "--nproc-per-node=2", "--no-python"]
WAYS = {
    # The nodes are named, since Slurm passes over one that is still completing the job before.
    "srun": ["salloc", "-N2", "-w", "n1,n2", "--exclusive", "rankrun", "--nnodes=all"],
    "mpirun": ["rankrun", "--hosts=n1,n2"],
}
ways = pytest.mark.parametrize("way", WAYS)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not shutil.which("mpicc"):
        lacking("Open MPI")
    path = tmp_path_factory.mktemp("mpi") / "allreduce"
    subprocess.run(["mpicc", "-x", "c", "-", "-o", path], input=SOURCE, text=True, check=True)
    return path


def start(rankrun, way, *words):
    env = {"OMPI_MCA_mpi_yield_when_idle": 1, "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "tcp,self"}
    return rankrun.spawn(*WAYS[way], *FLAGS, *words, on="login", env=env)


@both_slurms
@ways
def test_all_reduce(rankrun, cluster, program, way):
    start(rankrun, way, program).wait()
    for rank in range(4):
        assert rankrun.log(rank) == f"n{rank // 2 + 1} {rank}={rank} of 4 sum 6\n"


@ways
@pytest.mark.parametrize("mpi", ["openmpi5", "mpich"])
def test_an_mpi_that_set_up_provides(rankrun, cluster, way, mpi):
    prefix = dev_tool(f"{mpi}/bin/mpirun").parent.parent
    compile_ = ["cc", "-x", "c", "-", f"-I{prefix}/include", f"-L{prefix}/lib", "-lmpi"]
    compile_ += [f"-Wl,-rpath,{prefix}/lib", "-o", rankrun.dir / "program"]
    subprocess.run(compile_, input=SOURCE, text=True, check=True)
    sets = [f"--set=setup.conda={prefix}", "--set=env.UCX_TLS=tcp,self"]
    start(rankrun, way, *sets, "./program").wait()
    assert rankrun.log(3) == "n2 3=3 of 4 sum 6\n"
    if mpi == "openmpi5":
        start(rankrun, way, *sets, "./program", "exit").wait(7)
    else:
        # MPICH's other ranks may crash at once if a rank leaves in the middle of a collective.
        started = start(rankrun, way, *sets, "./program", "wait").await_text("sum", 4)
        rankrun.rank_process(2).kill()
        started.wait(137)
    assert (rankrun.cause["rank"], rankrun.cause["host"]) == (2, "n2")
    rankrun.await_no_survivor()


def test_ranks_keep_what_slurm_sets_for_each_task(rankrun, cluster):
    prolog = "#!/bin/sh\necho export SLINGSHOT_VNIS=$SLURM_PROCID\necho export OURS=slurms"
    options = f"--set=srun={{gpus-per-task: 1, task-prolog: {rankrun.write('prolog', prolog)}}}"
    say = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES $SLINGSHOT_VNIS $OURS"]
    command = ["salloc", "-N2", "-c2", "--gpus-per-node=2", "rankrun", "--nnodes=all", *FLAGS]
    env = {"SLINGSHOT_VNIS": "the job's"}
    rankrun.spawn(*command, options, "--set=env.OURS=ours", *say, on="login", env=env).wait()
    assert [rankrun.log(rank) for rank in range(4)] == [f"0 {rank} ours\n" for rank in range(4)]


def test_ranks_keep_what_hydra_sets_for_each_task(rankrun, cluster):
    conda = f"--set=setup.conda={dev_tool('mpich')}"
    start(rankrun, "mpirun", conda, "sh", "-c", "echo $MPI_LOCALRANKID/$MPI_LOCALNRANKS").wait()
    assert [rankrun.log(rank) for rank in range(4)] == ["0/2\n", "1/2\n"] * 2


def test_on_one_machine(rankrun, cluster, program):
    assert rankrun(*FLAGS, program, on="n3").out.count("of 2 sum 1") == 2


@ways
@pytest.mark.parametrize(("fault", "code"), [("exit", 7), ("crash", 139), ("abort", 9)])
def test_the_failing_rank_is_named(rankrun, cluster, program, way, fault, code):
    start(rankrun, way, program, fault).wait(code)
    assert (rankrun.cause["rank"], rankrun.cause["host"]) == (2, "n2")
    rankrun.await_no_survivor()


@ways
def test_leaving_without_finalize_is_no_success(rankrun, cluster, program, way):
    assert start(rankrun, way, program, "leave").wait(None).code != 0
    assert (rankrun.cause["kind"], rankrun.cause["rank"]) == ("early_exit", 2)


@ways
def test_nothing_is_left_after_the_launcher_is_killed(rankrun, cluster, program, way):
    start(rankrun, way, program, "wait").await_text("sum", 4)
    own = wait_until(lambda: named("rankrun", cluster.processes("login")), "it")
    own[-1].kill()
    rankrun.await_no_survivor()


@ways
def test_an_mpi_role_runs_on_its_own_nodes(rankrun, cluster, program, way):
    roles = f"""
        env: {{OMPI_MCA_mpi_yield_when_idle: 1, OMPI_MCA_pml: ob1, OMPI_MCA_btl: "tcp,self"}}
        roles:
          idle: {{service: true, command: [sleep, "999"]}}
          sum: {{nodes: 2, procs_per_node: 2, launcher: mpi, command: [{program}]}}
    """
    under = ["salloc", "-N3", "--exclusive"] * (way == "srun")
    run = ["rankrun", "run", rankrun.write("job.yaml", roles), *["--hosts=n[1-3]"] * (not under)]
    assert "[sum:3] n3 3=3 of 4 sum 6" in rankrun.spawn(*under, *run, on="login").wait().out
