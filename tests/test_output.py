"""Output is kept whole, and no reader or disk can hold the training up."""

import os
import re
import subprocess

import pexpect
import psutil

import testbed
from harness import BINARY, lacking, wait_until

FLOOD = """
    import os
    rank = os.environ["RANK"]
    for block in range(200):
        text = "".join(f"{rank} {block * 100 + n:06} {rank * 80}\\n" for n in range(100)).encode()
        # Writes that end in mid-line.
        for start in range(0, len(text), 3001):
            os.write(1, text[start : start + 3001])
    open(f"done-{rank}", "w")
"""


def flood_of(rank):
    return [f"{rank} {number:06} {str(rank) * 80}" for number in range(20_000)]


def terminal(rankrun, *words, **env):
    words, env = list(map(str, words)), rankrun.env | env
    return pexpect.spawn(str(BINARY), words, env=env, cwd=rankrun.dir, timeout=60, encoding="utf8")


def test_the_console_shows_what_torchruns_would(rankrun):
    done = rankrun("--no-python", "sh", "-c", "printf 'a\\nno end'; echo b >&2")
    assert done.out == "a\nno end"
    assert [line for line in done.err.splitlines() if not line.startswith("rankrun: ")] == ["b"]


def test_lines_of_different_ranks_never_mix(rankrun):
    lines = rankrun("--nproc-per-node=4", rankrun.write("t.py", FLOOD)).out.splitlines()
    assert len(lines) == 80_000
    for rank in range(4):
        assert [line for line in lines if line[0] == str(rank)] == flood_of(rank)
        assert rankrun.log(rank).splitlines() == flood_of(rank)


def test_any_bytes_and_a_huge_line_in_bounded_memory(rankrun):
    rankrun.write(
        "t.py",
        """
        import os, sys
        sys.stdout.buffer.write(bytes(range(256)))
        for _ in range(100):
            sys.stdout.buffer.write(b"\\xff" * 1_000_000)
        open("written", "w")
        sys.stdin.read()
        """,
    )
    job = rankrun.start("--tee=3", "--log-dir=logs", "t.py", stdin=subprocess.PIPE)
    wait_until((rankrun.dir / "written").exists, "the line")
    with open(f"/proc/{job.process.children()[0].pid}/status") as status:
        peak = int(re.search(r"VmHWM:\s+(\d+)", status.read())[1])
    job.popen.stdin.close()
    job.wait()
    assert peak < 60_000
    log = (rankrun.run_dir / "logs/attempt-0/rank-0.out").read_bytes()
    assert log == bytes(range(256)) + b"\xff" * 100_000_000
    assert job.files[0].read_bytes().count(b"\xff") == 100_000_001


def test_head_does_not_kill_the_training(rankrun):
    rankrun.write("t.py", FLOOD)
    done = rankrun.spawn("bash", "-c", "set -o pipefail; rankrun t.py | head -1").wait()
    assert done.out.splitlines() == flood_of(0)[:1]
    assert rankrun.log(0).splitlines() == flood_of(0)
    assert "dropped from stdout" in done.err


def test_a_stalled_reader_stalls_nothing_and_catches_up(rankrun):
    script = rankrun.write("t.py", FLOOD + "    import sys; sys.stdin.read()\n")
    pipes = {"stdout": subprocess.PIPE, "stdin": subprocess.PIPE}
    job = rankrun.start("--nproc-per-node=8", script, **pipes)
    wait_until(lambda: len(list(rankrun.dir.glob("done-*"))) == 8, "the ranks, with nobody reading")
    lines = job.popen.communicate()[0].decode().splitlines()
    job.wait()
    assert sorted(lines) == [line for rank in range(8) for line in flood_of(rank)]


def test_a_full_disk_is_survived_and_reported(rankrun):
    if lack := testbed.missing(ssh=False, slurm=False):
        lacking(lack)
    rankrun.write("t.py", FLOOD)
    line = "mkdir small; mount -t tmpfs -o size=256k tmpfs small; rankrun --run-dir small/run t.py"
    done = rankrun.spawn("unshare", "--mount", "sh", "-ec", line).wait()
    assert done.out.splitlines() == flood_of(0)
    assert re.search(r"\d+ bytes of output were dropped from the run directory: No space", done.err)


def test_in_the_home_a_log_keeps_its_head_and_tail(rankrun):
    env = {"RANKRUN_RUNS": None, "HOME": rankrun.dir, "RANKRUN_LOG_CAP_MB": "1"}
    done = rankrun("--no-python", "seq", "2000000", env=env)
    assert len(done.out.splitlines()) == 2_000_000
    files = (rankrun.dir / ".local/state/rankrun/runs").glob("*/logs/attempt-0/rank-0.out*")
    assert sum(path.stat().st_size for path in files) <= 1.25 * 2**20
    shown = rankrun("logs", "--rank=0", env=env)
    assert shown.out.startswith("1\n2\n") and shown.out.endswith("\n2000000\n")
    assert "dropped" in shown.err and "dropped" in done.err


def test_the_console_and_log_files_stay_whole_while_the_log_is_capped(rankrun):
    env = {"RANKRUN_RUNS": None, "HOME": rankrun.dir, "RANKRUN_LOG_CAP_MB": "1"}
    # A prefix and a filter for each of many lines make these far slower than the log.
    flags = ["--tee=1", "--duplicate-stdout-filters=needle", "--log-dir=logs", "--no-python"]
    flags.append("--log-line-prefix-template=>")
    done = rankrun(*flags, "sh", "-c", "yes | head -c 20000000", env=env)
    (file,) = rankrun.dir.glob("logs/*/attempt_0/0/stdout.log")
    assert file.stat().st_size == 20_000_000
    assert done.files[0].read_bytes().count(b"y\n") == 10_000_000


def test_ranks_see_the_terminal_and_progress_bars_stay_live(rankrun):
    rankrun.write(
        "t.py",
        """
        import os, sys
        print(sys.stdout.isatty(), sys.stderr.isatty(), os.get_terminal_size().columns)
        input()
        for percent in (10, 20):
            print(f"\\r{percent}%", end="", file=sys.stderr)
            input()
        """,
    )
    screen = terminal(rankrun, "t.py")
    # One at a time, since stdout and stderr keep no order between them.
    for text in ("True True 80", "10%", "20%"):
        screen.expect(text)
        screen.sendline()
    screen.expect(pexpect.EOF)
    assert screen.wait() == 0
    assert (rankrun.run_dir / "logs/attempt-0/rank-0.err").read_bytes() == b"\r10%\r20%"


def test_pdb_works_on_rank_0(rankrun):
    rankrun.write(
        "t.py", "import os\nx = 6\nif os.environ['RANK'] == '0': breakpoint()\nprint('on')"
    )
    screen = terminal(rankrun, "--nproc-per-node=2", "t.py")
    screen.expect_exact("(Pdb) ")
    screen.sendline("p x * 7")
    screen.expect("42")
    screen.sendline("c")
    screen.expect(pexpect.EOF)
    assert screen.wait() == 0


def test_no_color(rankrun):
    assert "\x1b[" in terminal(rankrun, "--no-python", "false").read()
    assert "\x1b[" not in terminal(rankrun, "--no-python", "false", NO_COLOR="1").read()


def test_a_closed_stdout_is_no_crash(rankrun):
    rankrun.spawn("sh", "-c", "rankrun --no-python echo kept <&- >&- 2>&-").wait()
    assert rankrun.log(0) == "kept\n"


def test_ranks_inherit_no_descriptor_of_rankruns(rankrun):
    job = rankrun.start(
        "--nproc-per-node=2",
        "--no-python",
        "sh",
        "-c",
        "echo ready; read x; :",
        stdin=subprocess.PIPE,
    ).await_text("ready", 2)
    rank = psutil.Process(rankrun.rank_process(1).pid)
    assert sorted(os.listdir(f"/proc/{rank.pid}/fd")) == ["0", "1", "2"]
    job.popen.stdin.close()
    job.wait()
