"""Mistakes that are caught before the queue, and what job files offer in their place."""

import pytest

from jobs import job, seen

MISTAKES = [
    ("args: {--data: $DATA/x}", "write ${DATA}"),
    ("env: {OUT: /x/$SLURM_JOB_ID}", "write {job_id}"),
    ("args: {--tag: $(date +%s)}", "hooks.before"),
    ("vars: {B: $((8 * 4))}", "${{"),
    ("args: {--data: ~/data}", "${HOME}"),
    ("slurm: {output: ~/logs/%j}", "${HOME}"),
    ("args: {--layers: 2 4}", "one word"),
    ("args: {--extra: '--bf16 --lr 1'}", "{split: TEXT}"),
    ("args: {--lr 3e-4: true}", "one word"),
    ("command: [python, report.py --lr 1]", "one word"),
    ("command: [srun, python, report.py]", "its own srun"),
    ("command: torchrun --nproc_per_node 8 report.py", "procs_per_node"),
    ("command: [python, -m, torch.distributed.run, report.py]", "procs_per_node"),
    ("command: [bash, -c, 'accelerate launch report.py']", "launcher: accelerate"),
    ("command: [python, -u, trian.py]", "trian.py does not exist"),
    ("procs_per_node: 1\nslurm: {gres: 'gpu:h100:4'}", "4 GPUs"),
    ("procs_per_node: 2\nnodes: 2\nslurm: {gpus: 8}", "4 GPUs"),
    ("procs_per_node: 1\nslurm: {gpus-per-task: 1, ntasks-per-node: 4}", "4 GPUs"),
]

INTENDED = """
    vars: {LR: 1, DB_PASSWORD: pa$sword, OPTS: --a --b}
    procs_per_node: 4
    slurm: {gpus-per-node: 4}
    command: [bash, -c, 'echo $RANK $(id) ~/x']
    args:
      --prompt: "two words"
      --price: $$USD
      --drop: ~model.head
      --layers: [2, 4]
      --more: {split: "${OPTS}"}
      --batch: ${{ 8 * nodes }}
    env: {PYTHONPATH: {prepend: [~/lib]}}
    setup: {venv: ~/venv, run: 'export A=$B'}
    hooks: {once: 'echo $(date) $LR'}
    restart: {progress_pattern: '^step|done$(?:x)?'}
"""


@pytest.mark.parametrize(("text", "fix"), MISTAKES)
def test_a_mistake_is_named_with_its_line_and_its_fix(rankrun, text, fix):
    job(rankrun, "name: x\n" + text)
    (warning,) = rankrun.json("check", "job.yaml", code=2)["warnings"]
    assert warning.startswith("job.yaml:2:") and fix in warning
    for words in (["plan"], ["submit", "--dry-run"]):
        assert warning in rankrun(*words, "job.yaml").err


def test_what_is_meant_gets_no_warning(rankrun):
    job(rankrun, INTENDED)
    assert rankrun("check", "job.yaml", "LR=2", "WANDB_MODE=offline").err == ""


def test_a_warning_changes_nothing_that_the_program_gets(rankrun):
    job(rankrun, "vars: {LR: 1}\nargs:\n  --a: $HOME ~/x\n  --lr: ${LR}")
    said = rankrun("run", "job.yaml", "lr=1e-2").err
    assert "job.yaml:1:8: the job file does not use lr; did you mean LR?" in said
    assert seen(rankrun)["args"] == ["--a", "$HOME ~/x", "--lr", "1"]


def test_a_torchrun_command_is_checked_too(rankrun):
    said = rankrun("check", "--gpus-per-node", "8", "gone.py", code=2).err
    assert "gone.py does not exist" in said and "--nproc-per-node gpu" in said


def test_an_env_file_is_expanded_only_on_request(rankrun):
    lines = "A=~/x\nB=${A}:$B\nC='$A'\nD=\"\\$A ${NO:-d}\"\nMY_TOKEN=$SOURCE\nPASSWORD='pa$s'"
    rankrun.write(".env", lines)
    job(rankrun, "env_file: .env")
    warnings = rankrun.json("check", "job.yaml", code=2)["warnings"]
    assert [warning.split(".env:")[1][0] for warning in warnings] == ["1", "2", "4", "5"]
    job(rankrun, "env_file: {path: .env, expand: true}")
    assert "MY_TOKEN names a variable that is not set" in rankrun("plan", "job.yaml", code=2).err
    rankrun.env |= {"HOME": "/h", "SOURCE": "hf_0123456789"}
    wanted = {"A": "/h/x", "B": "/h/x:", "C": "$A", "D": "$A d", "MY_TOKEN": "hf_0123456789"}
    for name in ("job.yaml", "again"):
        assert "warning" not in rankrun("run", rankrun.run_dir if name == "again" else name).err
        assert seen(rankrun)["env"].items() >= wanted.items()


def test_arithmetic_uses_settings_and_the_jobs_size(rankrun):
    text = """
        vars: {MICRO: 4, GLOBAL: "${{ MICRO * world_size }}", N: "${{ (1 + 3) / 2 }}"}
        procs_per_node: ${N}
        args:
          --global: ${GLOBAL}
          --steps: ${{ ${TOTAL:-100} / GLOBAL }}
          --seed: s${{ 10 + {rank} }}
          --minutes: ${{ minutes_left - 5 }}
    """
    job(rankrun, text)
    rankrun("run", "job.yaml")
    assert seen(rankrun, 1)["args"] == ["--global", "8", "--steps", "12", "--seed", "s11"]
    assert seen(rankrun)["env"]["GLOBAL"] == "8"
    assert 'MICRO is "1.5"' in rankrun("plan", "job.yaml", "MICRO=1.5", code=2).err
    assert "divides by zero" in rankrun("plan", "job.yaml", "MICRO=0", code=2).err
    assert "divides by zero" in rankrun("run", "job.yaml", "MICRO=0", code=125).err


@pytest.mark.parametrize("key", ["hooks:\n  before", "setup:\n  run"])
def test_a_hooks_error_names_the_job_files_line(rankrun, key):
    job(rankrun, f"name: x\n{key}: |\n    true\n\n    nonesuch\n    true")
    rankrun("run", "job.yaml", code=125)
    assert rankrun.cause["what"].endswith("at job.yaml:6")
    assert rankrun.cause["evidence"] == ["job.yaml: line 6: nonesuch: command not found"]
    job(rankrun, f"name: x\n{key}: exit 3")
    rankrun("run", "job.yaml", code=125)
    assert rankrun.cause["what"].endswith("at job.yaml:3")


def test_a_hostfile_with_a_port_is_refused(rankrun):
    rankrun.write("hosts", "n1:22 slots=2")
    said = rankrun("plan", "--hostfile=hosts", "--no-python", "true", code=2).err
    assert "line 1" in said and "~/.ssh/config" in said
