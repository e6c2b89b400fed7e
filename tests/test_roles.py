"""Jobs of several roles: on this machine, over ssh and under Slurm. R1 to R16 are what launch scripts do."""

import json
import re
import signal

import pytest

from casts import ROUTED, SERVER, TRAINER, RoleJob
from harness import wait_until
from machines import eight_gpus

everywhere = pytest.mark.parametrize("job", ["local", "ssh", "slurm"], indirect=True)
on_clusters = pytest.mark.parametrize("job", ["ssh", "slurm"], indirect=True)
KILL = "os.kill(os.getpid(), 9)"
FREEZE = "os.kill(os.getpid(), signal.SIGSTOP)"


@pytest.fixture
def job(rankrun, request):
    place = getattr(request, "param", "local")
    if place != "local":
        rankrun.cluster = request.getfixturevalue("cluster")
    return RoleJob(rankrun, place)


def blamed(job):
    return tuple(job.rankrun.cause.get(key) for key in ("role", "rank", "kind"))


@everywhere
def test_r1_r2_r9_r16_roles_have_their_own_nodes_ranks_and_logs(job):
    job.write(SERVER, TRAINER)
    nodes = 1 if job.place == "local" else 2
    sizes = [f"trainer.nodes={nodes}", "trainer.procs_per_node=2", "trainer.ports=[sync]"]
    job.start(*sizes, "server.args.--push={trainer.address}:{trainer.port.sync}")
    server, trainers = job.seen("server"), [job.seen("trainer", rank) for rank in range(2 * nodes)]
    first = trainers[0]["env"]
    assert [rank["env"]["WORLD_SIZE"] for rank in [server, *trainers[:1]]] == ["1", str(2 * nodes)]
    assert first["MASTER_PORT"] != server["env"]["MASTER_PORT"] and first["ROLE_NAME"] == "trainer"
    assert server["args"] == ["--push", f"{first['RANKRUN_ADDRESS']}:{first['RANKRUN_PORT_SYNC']}"]
    assert first["RANKRUN_RUN_ID"] == server["env"]["RANKRUN_RUN_ID"] == job.json("status")["id"]
    if job.place != "local":
        assert [rank["host"] for rank in [server, *trainers]] == ["n1", "n2", "n2", "n3", "n3"]
    done = job.finish()
    assert "[trainer:1] trainer is up" in done.out and job.order("started")[0] == "server"
    assert job("logs", "--role=server", "--rank=0").out == "server is up\n"
    assert job("logs").out.count(" is up") == 1 + 2 * nodes
    assert (job.rankrun.run_dir / "roles/trainer/logs/attempt-0/rank-1.out").exists()
    assert {role["state"] for role in job.roles().values()} == {"succeeded"}
    job.rankrun.await_no_survivor()


@everywhere
def test_r3_r4_r5_roles_on_one_node_get_separate_gpus(job, gpus):
    job.write(SERVER, TRAINER, ROUTED.split("    trainer:")[0], top="checks: false")
    sets = ["server.replicas=2", "server.gpus=1", "server.env.SUFFIX={replica}"]
    sets += [
        "trainer.beside=server",
        "trainer.procs_per_node=gpu",
        "trainer.env.ALL={server.urls.http}",
    ]
    visible = {} if job.place == "slurm" else {"CUDA_VISIBLE_DEVICES": "7,5,3,1"}
    # An agent that ssh starts cannot load the stand-in driver.
    eight_gpus(job.dir / "m")
    sets += ["--sysroot=m"] * (job.place == "ssh")
    job.start(*sets, "router.beside=server", "router.gpus=0", env=visible)
    ranks = [job.seen(name) for name in ("server0", "server1", "trainer", "router")]
    given = [rank["env"]["CUDA_VISIBLE_DEVICES"] for rank in ranks]
    assert given == (["7", "5", "3,1", ""] if visible else ["0", "1", "2,3", ""])
    assert len({rank["host"] for rank in ranks}) == 1 and ranks[2]["env"]["WORLD_SIZE"] == "2"
    ports = [rank["env"]["RANKRUN_PORT_HTTP"] for rank in ranks[:2]]
    assert re.findall(r":(\d+)", ranks[2]["env"]["ALL"]) == ports and len(set(ports)) == 2
    job.finish()


@on_clusters
def test_r4_r6_a_server_spans_nodes_and_a_role_runs_on_each(job):
    monitor = (
        "\nmonitor: {service: true, beside: server, nodes: all, command: [python3, actor.py, call]}"
    )
    job.write(SERVER, TRAINER, monitor)
    job.start(
        "server.nodes=2",
        "server.first_node_args.--api=true",
        "server.other_node_args.--head={server.address}",
    )
    first, second = job.seen("server"), job.seen("server", 1)
    assert (first["args"], second["args"]) == (
        ["--api"],
        ["--head", first["env"]["RANKRUN_ADDRESS"]],
    )
    assert first["env"]["RANKRUN_PORT_HTTP"] == second["env"]["RANKRUN_PORT_HTTP"]
    assert [job.seen("monitor", rank)["host"] for rank in (0, 1)] == ["n1", "n2"]
    assert job.seen("trainer")["host"] == "n3"
    assert "has stopped" in job("stop").out
    job.launcher.wait(143)


@everywhere
def test_r7_r8_roles_differ_in_their_keys_and_can_be_left_out(job):
    roles = """
        one:
          launcher: jax
          env: {OWN: one}
          setup: {limits: {nofile: 300}}
          command: [sh, -c, 'ulimit -n; exec python3 actor.py exit "$@"', "-"]
          args: {--judge: "{judge.address}"}
          needs: [judge]
        two: {launcher: deepspeed, needs: [one], env: {ALL: null}, command: [python3, actor.py, exit]}
        judge: {enabled: "${JUDGE}", service: true, command: [python3, actor.py, call]}
    """
    job.write(roles, top="vars: {JUDGE: 0}\nenv: {ALL: all}\nhooks: {once: echo once >> order}")
    assert "[one:0] 300" in job.start().wait().out
    one, two = job.seen("one"), job.seen("two")
    assert (one["env"]["ALL"], one["env"]["OWN"], one["args"]) == ("all", "one", [])
    assert "JAX_COORDINATOR_ADDRESS" in one["env"] and "CROSS_RANK" in two["env"]
    assert not {"ALL", "OWN"} & two["env"].keys()
    assert (job.dir / "order").read_text().split() == ["once", "started", "one", "started", "two"]
    assert len(job.json("plan", "job.yaml", "JUDGE=1")["roles"]) == 3


@everywhere
def test_r10_r14_a_role_restarts_alone_on_its_port_or_with_another(job):
    job.write(SERVER, TRAINER.replace(', "{server.url.http}"', ""), top="restart: {max: 2}")
    job.start("server.replicas=2", "server.env.SUFFIX={replica}", "trainer.restart.with=server")
    kept, first, trainer = (job.seen(name) for name in ("server0", "server1", "trainer"))
    job.do("server1", KILL)
    second = job.seen("server1", other_than=first)
    port = int(first["env"]["RANKRUN_PORT_HTTP"])
    assert int(second["env"]["RANKRUN_PORT_HTTP"]) == port < 32768
    job.await_phase("server.1", "ready")
    assert (job.seen("server0"), job.seen("trainer")) == (kept, trainer)
    job("restart", "--role=server.0")
    kept = job.seen("server0", other_than=kept)
    job.await_phase("server.0", "ready")
    assert (job.seen("server1"), job.seen("trainer")) == (second, trainer)
    job.do("trainer", "raise KeyError")
    again = job.seen("trainer", other_than=trainer)
    assert again["time"] > max(job.seen(f"server{n}")["time"] for n in (0, 1)) > kept["time"]
    job.finish()
    assert [role["attempt"] for role in job.roles().values()] == [2, 2, 1]


def test_r10_a_port_is_kept_from_other_jobs_while_nothing_listens(job):
    """Without reservations, 320 of 5,000 ports would collide in all but one of 30,000 runs."""
    names = [f"p{number}" for number in range(64)]
    role = (
        f"\nidle: {{ports: {names}, command: [python3, actor.py, call], env: {{SUFFIX: '${{N}}'}}}}"
    )
    job.write(role)
    launchers = [job.start(f"N={number}") for number in range(5)]
    envs = [job.seen(f"idle{number}")["env"] for number in range(5)]
    assert len({env[f"RANKRUN_PORT_{name.upper()}"] for env in envs for name in names}) == 320
    job.finish()
    assert all(launcher.wait() for launcher in launchers)


@everywhere
def test_r11_each_kind_of_probe_holds_a_dependant_back(job):
    probes = {
        "http": "{http: /health}",
        "tcp": "{tcp: http}",
        "log": "{log: 'is up$'}",
        "file": "{file: 'listens.{role}'}",
        "run": "{run: 'test -e listens.$RANKRUN_ROLE'}",
    }
    common = "service: true, beside: client, ports: [http], command: [python3, actor.py, serve]"
    servers = [f"\nby-{name}: {{{common}, ready: {probe}}}" for name, probe in probes.items()]
    needs = [f"by-{name}" for name in probes]
    job.write(*servers, f"\nclient: {{needs: {needs}, command: [python3, actor.py, exit]}}")
    gates = [job.rankrun.write(f"wait.{name}", "") for name in needs]
    job.rankrun.write("listens.by-file", "from an earlier run")
    job.start()
    for name, gate in zip(needs, gates, strict=True):
        job.seen(name)
        assert [job.roles()[each]["phase"] for each in (name, "client")] == ["starting", "waiting"]
        gate.unlink()
        if gate != gates[-1]:
            job.await_phase(name, "ready")
    job.launcher.wait()
    assert job.seen("client")["time"] > float((job.dir / "listens.by-run").read_text())


@everywhere
def test_r11_a_server_that_dies_while_loading_ends_the_job(job):
    job.write(SERVER, TRAINER)
    job.rankrun.write("wait.server", "")
    job.do("server", "raise MemoryError('the model is too large')")
    done = job.start().wait(1)
    assert "server: rank 0" in done.out + done.err and job.order("started") == ["server"]
    assert blamed(job)[:2] == ("server", 0) and job.roles()["trainer"]["state"] == "stopped"


def test_a_server_that_never_gets_ready_or_that_leaves_is_the_cause(job):
    job.write(SERVER, TRAINER.replace(', "{server.url.http}"', ""))
    gate = job.rankrun.write("wait.server", "")
    assert "Connection refused" in job.start("server.ready.timeout=1s").wait(124).err
    assert "not ready within" in job.rankrun.cause["what"] and blamed(job) == ("server", 0, "hang")
    gate.unlink()
    job.start()
    job.seen("trainer")
    job.do("server", "os._exit(0)")
    job.launcher.wait(125)
    assert blamed(job) == ("server", 0, "early_exit")


@everywhere
def test_r12_a_server_that_stops_answering_is_restarted(job):
    job.write(SERVER, TRAINER, top="stop: {grace: 1s}\nrestart: {max: 1}")
    job.start("server.alive={every: 200ms, failures: 2, timeout: 3s}")
    server, trainer = job.seen("server"), job.seen("trainer")
    job.do("server", FREEZE)
    job.seen("server", other_than=server)
    job.seen("trainer", other_than=trainer)
    said = job.finish()
    assert "has stopped answering" in said.out + said.err
    assert "another role was down (not counted" in said.out + said.err


def test_an_idle_service_is_no_hang(job):
    ticks = "for n in 1 2 3 4 5 6 7 8; do echo step $n; sleep 0.5; done"
    job.write(
        SERVER,
        f"\ntrainer: {{needs: [server], command: [sh, -c, '{ticks}']}}",
        top="restart: {hang_timeout: 3s}",
    )
    assert "no progress" not in job.start("--hang-timeout=3s").wait().err


@everywhere
@pytest.mark.parametrize("ending", ["success", "failure", "stop"])
def test_r13_r15_roles_stop_in_reverse_order_and_leave_nothing(job, ending):
    job.write(SERVER, ROUTED, top="env: {TAKES: 0.3}")
    job.start()
    job.seen("trainer")
    job.do("server", "os.system('setsid sleep 999 &')")
    wait_until(lambda: not (job.dir / "do.server.0").exists(), "the daemon")
    if ending == "stop":
        job("stop")
    else:
        job.do("trainer", f"os._exit({3 * (ending == 'failure')})")
    job.launcher.wait({"success": 0, "failure": 3, "stop": 143}[ending])
    lines = (job.dir / "order").read_text().splitlines()[3:]
    names = ["trainer"] * (ending == "stop") + ["router", "server"]
    assert lines == [f"{what} {name}" for name in names for what in ("stopping", "stopped")]
    job.rankrun.await_no_survivor()


@pytest.mark.parametrize("job", ["slurm"], indirect=True)
def test_r13_scancel_stops_the_trainer_first_and_its_signals_spare_services(job):
    job.write(SERVER, TRAINER, top="env: {TAKES: 0.5}")
    job.start()
    job.seen("trainer")
    job.do("trainer", "signal.signal(signal.SIGUSR1, lambda *_: note('saved')); note('listens')")
    wait_until(lambda: job.order("listens"), "the handler")
    job_id = job.json("status")["job_id"]
    job.rankrun.cluster.run("login", "scancel", "--signal=USR1", job_id)
    wait_until(lambda: job.order("saved"), "the signal")
    job.rankrun.cluster.run("login", "scancel", job_id)
    job.launcher.wait(None)
    assert (
        (job.dir / "order")
        .read_text()
        .endswith("stopped trainer\nstopping server\nstopped server\n")
    )
    assert job.rankrun.cause["kind"] == "cancelled"


@pytest.mark.parametrize("job", ["local", "ssh"], indirect=True)
def test_r15_nothing_outlives_a_launcher_that_is_killed(job):
    job.write(SERVER, TRAINER)
    job.start()
    job.seen("trainer")
    job.launcher.signal(signal.SIGKILL)
    job.rankrun.await_no_survivor()


@everywhere
@pytest.mark.parametrize(
    ("name", "fault", "kind"),
    [
        (
            "server",
            "import atexit; atexit.register(time.sleep, 1); server.server_close(); raise KeyError",
            "exception",
        ),
        ("server", FREEZE, "hang"),
        ("router", KILL, "signal"),
        ("router", FREEZE, "hang"),
    ],
    ids=["slow-exit", "frozen", "killed", "frozen-behind-a-tcp-probe"],
)
def test_the_cause_is_the_role_that_failed_first(job, name, fault, kind):
    job.write(SERVER, ROUTED, top="stop: {grace: 1s}")
    job.start("trainer.env.TIMEOUT=3")
    job.seen("trainer")
    job.do(name, fault)
    done = job.launcher.wait(None)
    assert done.code != 0 and blamed(job) == (name, 0, kind)
    assert f"--role {name} --rank 0" in done.out + done.err and job.json("why")["role"] == name


@pytest.mark.parametrize("job", ["ssh"], indirect=True)
def test_a_server_moves_to_a_spare_and_its_client_follows(job):
    job.write(SERVER, TRAINER)
    job.start(
        "server.restart.spares=1",
        "trainer.command=[python3, actor.py, call]",
        "trainer.env.AT={server.address}",
    )
    server, trainer = job.seen("server"), job.seen("trainer")
    job("restart", "--role=server", "--exclude=n1")
    moved = job.seen("server", other_than=server)
    assert (moved["host"], trainer["host"]) == ("n2", "n3")
    assert job.seen("trainer", other_than=trainer)["env"]["AT"] == moved["env"]["RANKRUN_ADDRESS"]
    job.finish()


@pytest.mark.parametrize("job", ["slurm"], indirect=True)
def test_a_requeued_job_continues_each_roles_record(job):
    deadline = "deadline: {limit: 20s, margin: 10s, signal: TERM, requeue: true, max_requeues: 1}"
    job.write(SERVER, TRAINER, top=deadline)
    job_id = job.json("submit", "job.yaml")["job_id"]
    job.launcher = job.rankrun.start("wait", job_id, on="login")
    wait_until(lambda: job.rankrun.slurm_job(job_id)["Restarts"] == "1", "the requeue")
    assert job.order("stopped") == ["trainer", "server"]
    job.rankrun.write("finish", "")
    job.launcher.wait()
    assert [role["attempt"] for role in job.roles().values()] == [1, 1]


def test_a_held_trainer_keeps_its_server_and_resumes_preloaded(job):
    job.write(
        SERVER, TRAINER, top="preload: http.server\ncheckpoints: {dir: out, complete: {file: done}}"
    )
    job.start("--hold=10m")
    server, trainer = job.seen("server"), job.seen("trainer")
    job.rankrun.write("out/step-1/done", "")
    job.do("trainer", "raise KeyError")
    wait_until(lambda: job.json("status")["state"] == "held", "the hold")
    job("restart")
    assert job.seen("trainer", other_than=trainer)["env"]["RANKRUN_CHECKPOINT"].endswith("step-1")
    assert job.seen("server") == server and "RANKRUN_CHECKPOINT" not in server["env"]
    assert job.finish().err.count(": preloaded http") == 2


@everywhere
def test_the_views_and_exec_take_a_role(job):
    job.write(SERVER, TRAINER)
    job.start("trainer.procs_per_node=2")
    job.seen("trainer", 1)
    following = job.rankrun.start("logs", "--follow", on=job.on).await_text(" is up", 3)
    job.await_phase("trainer", "running")
    assert re.search(r"server +ready +0 +1 .* \S+:\d+", job("status").out)
    assert [rank["role"] for rank in job.json("status")["ranks"]] == [
        "server",
        "trainer",
        "trainer",
    ]
    own = job.json("status", "--role=server")
    assert (own["role"], own["ready"], len(own["ranks"])) == ("server", True, 1)
    assert 'role="server"} 1' in job("status", "--prometheus").out
    assert len(job.json("stacks", "--role=trainer")["ranks"]) == 2
    assert job("stacks").out.count("actor.py") >= 2
    show = ["--", "sh", "-c", "echo $RANKRUN_ROLE $RANK"]
    assert job("exec", "--role=server", *show).out == "server 0\n"
    assert job("exec", "--rank=1", *show).out == "trainer 1\n"
    assert len(job("exec", "--all", *show).out.splitlines()) == 3
    assert "unknown role `sever`" in job("logs", "--role=sever", code=2).err
    before = job.seen("server"), job.seen("trainer")
    job("restart")
    job.seen("server", other_than=before[0])
    job.seen("trainer", other_than=before[1])
    job.finish()
    assert "[trainer:1] trainer is up" in following.wait().out
    page = job("report", "--output=-").out
    assert "Role server" in page and "Role trainer" in page
    assert "Role server" not in job("report", "--role=trainer", "--output=-").out


def test_a_recorded_job_runs_again_and_is_pruned_whole(job):
    job.write(SERVER, TRAINER, top="vars: {LR: 1}")
    job.rankrun.write("finish", "")
    job.start(
        "trainer.args.--lr=${LR}", "server.args.--api-key=hunter2hunter2", "--", "more"
    ).wait()
    first = job.rankrun.run_dir
    stored = [path.read_text() for path in first.rglob("*.json")]
    assert not any("hunter2" in text for text in stored)
    assert json.loads((first / "job.json").read_text())["format"] == 2
    job("run", first, "LR=2", env={"RANKRUN_SECRET_1": "hunter2hunter2"})
    assert job.seen("trainer")["args"][1:] == ["--lr", "2", "more"]
    assert "only the role server" in job("run", first / "roles/server", code=2).err
    job("prune", "--keep=0")
    assert not first.exists()


def test_the_plan_draws_nodes_gpus_and_roles(job):
    job.write(SERVER, TRAINER, top="slurm: {gpus-per-node: 8}")
    sets = ["server.replicas=2", "trainer.nodes=4", "trainer.procs_per_node=gpu"]
    sets = [f"--set=roles.{each}" for each in sets]
    picture = job("plan", "job.yaml", *sets).out
    assert re.search(r"<node 0> +\[server.0 GPUs 0-3\] \[server.1 GPUs 4-7\]", picture)
    assert re.search(r"<node 1> to <node 4> +\[trainer GPUs 0-7\]", picture)
    (trainer,) = job.json("plan", "job.yaml", *sets, "--role=trainer")["roles"]
    assert len(trainer["ranks"]) == 32
    assert "#SBATCH --nodes=5" in job("submit", "job.yaml", *sets, "--dry-run").out


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ("server.needs=[trainer]", "`needs` has a cycle: server, trainer"),
        ("trainer.needs=[sever]", "unknown role `sever`; did you mean server?"),
        ("trainer.env.A={judge.address}", "unknown role `judge`"),
        ("trainer.env.A={server.port.grpc}", "server has no port `grpc`"),
        ("trainer.env.A={port.grpc}", "trainer has no port `grpc`"),
        ("trainer.env.A=at {server.adress}", "unknown placeholder {server.adress}"),
        ("trainer.service=true", "only services"),
        ("trainer.gpus=9", "ask for 9 GPUs on one node"),
        ("trainer.beside=server", "give all but one of them `gpus`"),
        ("trainer.beside=trainer", "`beside` has a cycle"),
        ("server={replicas: 2, caches: {root: c, recreate: true}}", "none may use recreate"),
        ("server.ready.tcp=http", "and not both"),
        ("server.slurm.time=1", "is for the whole job"),
        ("server.comand=x", "did you mean command?"),
        ("all.command=x", "needs another name"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(job, change, error):
    job.write(SERVER, TRAINER, top="slurm: {gpus-per-node: 8}")
    for command in (["plan"], ["check"], ["submit", "--dry-run"]):
        assert error in job(*command, "job.yaml", f"--set=roles.{change}", code=2).err


@on_clusters
def test_a_node_with_too_few_gpus_starts_no_role(job, gpus):
    job.write(SERVER, TRAINER, top="checks: false")
    flags = ["--hosts=n1,n2"] if job.place == "ssh" else []
    under = ["salloc", "--nodes=2", "--gpus-per-node=1"] * (job.place == "slurm")
    run = ["rankrun", "run", "job.yaml", "--set=roles.trainer.gpus=9", *flags]
    assert "ask for 9 GPUs" in job.rankrun.spawn(*under, *run, on="login").wait(125).err
    assert not (job.dir / "order").exists()


def test_a_job_without_roles_takes_their_placeholders_as_text(rankrun):
    rankrun.write("job.yaml", "command: [echo, '{role} {replica} {port.http} {a.address}']")
    assert rankrun("run", "job.yaml").out == "{role} {replica} {port.http} {a.address}\n"
    assert not {"roles", "role"} & rankrun.json("status").keys()
    assert json.loads((rankrun.run_dir / "job.json").read_text())["format"] == 1
