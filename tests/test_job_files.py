"""Settings, values, secrets, errors and plans of job files, and `rankrun init`."""

import json
import re

import jsonschema
import pytest
import yaml

from harness import PYTHON_BIN, ROOT
from jobs import job, seen

TOKEN = "hf_0123456789abcdef"
AWKWARD = ["two words", 'it\'s "so"', "$(touch made) `touch made`", "a\nb", "*", "a=b", "é"]


def test_values_reach_the_program_as_typed(rankrun):
    typed = ["3e-4", "1.10", "007", "no", "48:00:00", "^openib", "0x1F", "1_000"]
    pairs = "".join(f"  --v{n}: {value}\n" for n, value in enumerate(typed))
    variables = "".join(f"  V{n}: {value}\n" for n, value in enumerate(typed))
    rankrun("run", job(rankrun, f"args:\n{pairs}env:\n{variables}"))
    assert seen(rankrun)["args"][1::2] == typed
    assert [seen(rankrun)["env"][f"V{n}"] for n in range(len(typed))] == typed


def test_what_may_be_a_slip_is_named(rankrun):
    done = rankrun("run", job(rankrun, "args: {--on: True}"))
    assert seen(rankrun)["args"] == ["--on", "True"] and "1:14: True is passed as" in done.err
    pasted = job(rankrun, "name:\u00a0x\nnodes: 1")
    assert "1:1: a no-break space" in rankrun("run", pasted, code=2).err


def test_settings_never_become_shell(rankrun):
    names = [f"S{n}" for n in range(len(AWKWARD))]
    values = json.dumps([f"${{{name}}}" for name in names])
    job(rankrun, f"args: {{--all: {values}}}\nhooks: {{before: 'export COPY=\"$S2\"'}}")
    rankrun(
        "run",
        "job.yaml",
        *map("=".join, zip(names, AWKWARD, strict=True)),
        "--",
        "--rest",
        "${X} {rank}",
    )
    assert seen(rankrun)["args"] == ["--all", *AWKWARD, "--rest", "${X} {rank}"]
    assert seen(rankrun)["env"]["COPY"] == AWKWARD[2]
    assert not (rankrun.dir / "made").exists()


def test_the_command_line_beats_the_environment_beats_the_file(rankrun):
    job(
        rankrun, "vars: {A: file, B: file, C: file, D: '${C}/d', E: {value: file, from_env: false}}"
    )
    done = rankrun("run", "job.yaml", "C=line", env={"B": "env", "C": "env", "E": "env"})
    env = seen(rankrun)["env"]
    assert [env[name] for name in "ABCDE"] == ["file", "env", "line", "line/d", "file"]
    assert "B=env (from the environment)" in done.err
    assert "C=line (from the command line)" in done.err


def test_a_site_file_is_extended_and_overlaid(rankrun):
    rankrun.write("site/base.yaml", "env: {SITE: 1, GONE: 1}\nhooks: {before: export ORDER=a}")
    job(
        rankrun,
        """
        extends: site/base.yaml
        env: {GONE: null}
        hooks: {before: 'export ORDER="$ORDER b"'}
        when:
          - {if: "${DEBUG:-}", presets: [debug]}
          - {if: ["${FAST:-}", "${GPUS:-1} > 1"], error: FAST needs a single GPU}
        """,
    )
    rankrun("run", "job.yaml", "DEBUG=1", "FAST=1")
    env = seen(rankrun)["env"]
    assert (env["SITE"], env["ORDER"], env["NCCL_DEBUG"]) == ("1", "a b", "INFO")
    assert "GONE" not in env
    refused = rankrun("run", "job.yaml", "FAST=1", "GPUS=2", code=2)
    assert "FAST needs a single GPU" in refused.err


@pytest.mark.parametrize("form", [["run", "job.yaml"], ["report.py"]])
def test_flags_and_set_work_in_each_form(rankrun, form):
    job(rankrun, "procs_per_node: 1")
    flags = ["--nproc_per_node", "2", "--set", "env.ME=r{rank}", "--run-dir", "out"]
    flags += ["--set", "hooks.before=export HOOKED=1"]
    words = [*form, *flags] if form[0] == "run" else [*flags, *form]
    rankrun(*words)
    assert (seen(rankrun, 1)["env"]["ME"], seen(rankrun, 1)["env"]["HOOKED"]) == ("r1", "1")
    assert rankrun.run_dir == rankrun.dir / "out"
    ranks = rankrun.json("plan", *[word for word in words if word != "run"])["ranks"]
    assert [rank["env"]["ME"] for rank in ranks] == ["r0", "r1"]


def test_every_fault_is_located_in_one_pass(rankrun):
    job(
        rankrun,
        """
        node: 2
        vars:
          DATA: {required: true, help: tokenized data}
          OUT: {required: true}
          X: ${Y}
          Y: ${X}
        setup: {vnev: .venv}
        args: {--id: "${SLURM_JOB_ID}"}
        """,
    )
    said = rankrun("run", "job.yaml", code=2).err
    for part in [
        "job.yaml:1:1: unknown key `node`; did you mean nodes?",
        "2 required settings: DATA (tokenized data), OUT",
        "cycle: X -> Y -> X",
        "job.yaml:7:9: unknown key `setup.vnev`; did you mean venv?",
        "use {job_id}",
    ]:
        assert part in said
    assert not rankrun.runs.exists()


@pytest.mark.parametrize(
    "words, message",
    [
        (["run"], "name a job file"),
        (["run", "none.yaml"], "cannot read it"),
        (["run", "report.py"], "is a script"),
        (["run", "job.yaml", "stray"], "is not KEY=VALUE"),
        (["run", "job.yaml", "restart.max=3"], "use --set"),
        (["run", "job.yaml", "--lr", "1"], "go after --"),
        (["run", "job.yaml", "--set", "restart.mx=1"], "did you mean max?"),
        (["run", "job.yaml", "--nnodes", "2"], "nothing says where they are"),
        (["run", "job.yaml", "--follow"], "are for `rankrun submit`"),
        (["run", "."], "cannot read"),
        (["job.yaml"], "`rankrun run job.yaml`"),
    ],
)
def test_bad_usage_says_what_to_do(rankrun, words, message):
    job(rankrun, "")
    assert message in rankrun(*words, code=2).err


def test_secrets_reach_the_ranks_and_nothing_else(rankrun):
    rankrun.write(".env", f"HF_TOKEN={TOKEN}\n")
    job(
        rankrun,
        """
        env_file: .env
        vars: {TOKENIZER_TYPE: bpe-of-some-length}
        command: [sh, -c, 'echo "$HF_TOKEN $WANDB_API_KEY $2 $4" >got', sh]
        args: {--hub: "${HF_TOKEN}", --late: "{env.LATE_TOKEN}"}
        hooks: {before: 'export LATE_TOKEN=$(echo terces-etal | rev); set -x; : $HF_TOKEN'}
        """,
    )
    key = "WANDB_API_KEY=wandb-0123456789"
    said = [rankrun(command, "job.yaml", key) for command in ("run", "plan")]
    said += [
        rankrun("plan", "--json", "job.yaml", key),
        rankrun("submit", "--dry-run", "job.yaml", key),
    ]
    got = f"{TOKEN} wandb-0123456789 {TOKEN} late-secret\n"
    assert (rankrun.dir / "got").read_text() == got
    first = rankrun.run_dir
    recorded = [path.read_text() for path in first.rglob("*") if path.is_file()]
    text = "".join(recorded + [done.out + done.err for done in said])
    assert not re.search(f"{TOKEN}|wandb-0123|late-secret", text)
    assert "TOKENIZER_TYPE=bpe-of-some-length" in (first / "env.txt").read_text()

    (rankrun.dir / "got").unlink()
    assert "set WANDB_API_KEY in the environment" in rankrun("run", first, code=2).err
    rankrun("run", first, key)
    assert (rankrun.dir / "got").read_text() == got


def test_a_run_can_be_run_again_as_it_was(rankrun):
    job(rankrun, "vars: {LR: 1}\nargs: {--lr: '${LR}'}\nrun_dir: runs/mine_{run_id}")
    rankrun("run", "job.yaml", "LR=2", "--", "more")
    first = rankrun.run_dir
    (rankrun.dir / "job.yaml").unlink()
    rankrun("run", first / "job.json", "--set", "env.AGAIN=1", env={"LR": "3"})
    assert rankrun.run_dir != first and rankrun.run_dir.name.startswith("mine_")
    assert (seen(rankrun)["args"], seen(rankrun)["env"]["AGAIN"]) == (["--lr", "2", "more"], "1")
    rankrun("run", first, "LR=4")
    assert seen(rankrun)["args"] == ["--lr", "4", "more"]


def test_tokens_reach_ssh_hosts(rankrun, cluster):
    rankrun.write(".env", f"HF_TOKEN={TOKEN}")
    job(rankrun, "env_file: .env\nforward_env: [WANDB_*]\nenv: {SIZE: {default: 1}}")
    env = {"WANDB_API_KEY": "key", "SIZE": "2", "PRIVATE": "1"}
    rankrun("run", "job.yaml", "--hosts", "n1,n2", on="login", env=env)
    there = seen(rankrun, 1)
    assert [there["env"].get(name) for name in ("HF_TOKEN", *env)] == [TOKEN, "key", "2", None]
    assert there["host"] == "n2"


def test_a_plan_is_what_a_run_does(rankrun):
    job(
        rankrun,
        """
        procs_per_node: 2
        vars: {OUT: "out/{host}"}
        presets: [debug, offline, deterministic, expandable-segments]
        caches: cache
        args: {--out: "${OUT}/{rank}", --of: "{all.rank}"}
        env: {PYTHONPATH: {prepend: [.]}, OLD: {unset: true}}
        """,
    )
    ranks = rankrun.json("plan", "job.yaml", env={"OLD": "1"})["ranks"]
    assert not rankrun.runs.exists() and not (rankrun.dir / "cache").exists()
    rankrun("run", "job.yaml", env={"OLD": "1"})
    for rank in ranks:
        real = seen(rankrun, rank["rank"])
        assert (real["args"], real["cwd"]) == (rank["argv"][2:], rank["cwd"])
        known = {name: value for name, value in rank["env"].items() if "<" not in (value or "")}
        assert {name: real["env"].get(name) for name in known} == known
    assert ranks[0]["env"]["OLD"] is None


def test_a_plan_says_once_what_all_ranks_share(rankrun):
    job(rankrun, "vars: {OUT: 'o/{host}'}\nenv: {ME: '{rank}', ALL: 1}")
    words = ["job.yaml", "--hosts=a:2,b:1"]
    ranks = rankrun.json("plan", *words)["ranks"]
    got = [[rank["env"].get(name) for name in ("OUT", "ME", "OMP_NUM_THREADS")] for rank in ranks]
    assert got == [["o/a", "0", "1"], ["o/a", "1", "1"], ["o/b", "2", None]]
    shared, *own = rankrun("plan", *words).out.split("\nRank ")
    for rank, text in zip(ranks, own, strict=True):
        shown = re.findall(r"^  (\w+)=.*  # (.*)", shared + text, re.M)
        assert sorted(shown) == sorted(rank["origins"].items())
    assert "ALL=1" in shared and "OUT=o/b" in own[2]


def test_a_laptop_plans_for_a_large_cluster(rankrun):
    job(
        rankrun,
        """
        nodes: 1024
        procs_per_node: gpu
        presets: [debug]
        slurm: {gpus-per-node: "h100:8", time: "4:00:00"}
        args: {--minutes: "{minutes_left}", --last: "{env.LAST}"}
        setup: {modules: [cuda]}
        hooks: {once: make, on_failure: dmesg}
        bind: {gpu: one, nic: PHB}
        """,
    )
    plan = rankrun.json("plan", "job.yaml")
    last = plan["ranks"][-1]
    assert (last["rank"], last["local_rank"], last["env"]["WORLD_SIZE"]) == (8191, 7, "8192")
    assert last["argv"][3] in ("239", "240") and last["argv"][5] == "{env.LAST}"
    assert [step["stage"] for step in plan["steps"]] == ["setup", "once", "on_failure"]
    shown = rankrun("plan", "job.yaml", "--nnodes=2").out
    assert "module load cuda" in shown and "NCCL_DEBUG=INFO  # preset debug" in shown


def test_init_writes_a_file_that_runs_here(rankrun):
    rankrun.write("train my $model.py", "import sys; print(sys.prefix)")
    rankrun.spawn("python", "-m", "venv", "--without-pip", ".venv").wait()
    rankrun("init", env={"PATH": PYTHON_BIN})
    rankrun("run", "job.yaml")
    assert rankrun.log(0) == f"{rankrun.dir}/.venv\n"
    schema = json.loads((rankrun.dir / ".rankrun-schema.json").read_text())
    jsonschema.validate(yaml.safe_load((rankrun.dir / "job.yaml").read_text()), schema)
    assert "--force" in rankrun("init", code=2).err


def test_init_reads_the_cluster(rankrun, cluster):
    written = yaml.safe_load(rankrun("init", "-", on="login").out)
    assert (written["slurm"]["partition"], written["slurm"]["gpus-per-node"]) == ("main", 4)


def test_the_shipped_schema_is_current(rankrun):
    shipped = (ROOT / "docs/job.schema.json").read_text()
    advice = "run: rankrun init --schema >docs/job.schema.json"
    assert rankrun("init", "--schema").out == shipped, advice
    jsonschema.Draft7Validator.check_schema(json.loads(shipped))
    for wrong in ({"node": 2}, {"setup": {"vnev": "x"}}, {"when": [{"nodes": []}]}):
        assert not jsonschema.Draft7Validator(json.loads(shipped)).is_valid(wrong)


def test_the_examples_are_short_and_fit_the_schema(rankrun):
    schema = json.loads(rankrun("init", "--schema").out)
    paths = list(ROOT.glob("examples/*/job.yaml"))
    assert len(paths) >= 4
    for path in paths:
        assert len(path.read_text().splitlines()) <= 50, path
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)


@pytest.mark.parametrize("page", ["job-file", "launch-scripts", "launchers", "containers"])
def test_every_job_file_in_the_docs_can_be_planned(rankrun, page):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
    assert blocks
    schema = json.loads(rankrun("init", "--schema").out)
    for name in ("site.yaml", "zero3.yaml"):
        rankrun.write(name, "{}")
    rankrun.write(".env", "")
    for block in blocks:
        jsonschema.validate(yaml.safe_load(block), schema)
        plan = rankrun.json("plan", job(rankrun, block), "DATA_PATH=/data", env={"USER": "me"})
        assert plan["ranks"], block
