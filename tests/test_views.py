"""`status`, `top`, `report`, Prometheus metrics and `prune`."""

import json
import math
import os
import re
import shutil
import signal
import urllib.request
from html.parser import HTMLParser

import pytest
from prometheus_client.parser import text_string_to_metric_families

import verdicts
from casts import SERVER, TRAINER, RoleJob
from harness import ROOT, lacking, shared_data, wait_until
from large_run import IDLE_RANK, write_large_run

SHELL = ["--no-python", "sh", "-c"]
FAST = "--set=monitor.every=50ms"


def megatron(step, loss=2.5, ms=100):
    return (
        f" [2025-01-02 03:04:05] iteration {step:8}/     100 | consumed samples: {step * 8:12} |"
        f" elapsed time per iteration (ms): {ms:.1f} | lm loss: {loss:.6E} | loss scale: 1.0 |\n"
    )


def await_status(rankrun, wanted, *args, **options):
    def found():
        status = rankrun.json("status", rankrun.run_dir, *args, **options)
        return status if wanted(status) else None

    return wait_until(found, "the status")


def flags(status):
    return {(flag["kind"], flag["rank"]) for flag in status["flags"]}


def test_status_from_a_login_node_and_after_the_launchers_node_dies(rankrun, cluster):
    rankrun.write("said", megatron(39) + megatron(40))
    rank = "[ $RANK = 0 ] || cat said; sleep 600"
    job = rankrun.sbatch(f"rankrun --nnodes all --no-python sh -c '{rank}'", "-N2", "--time=30")
    status = await_status(
        rankrun, lambda it: it["progress"] and it["allocation_seconds_left"], on="login"
    )
    assert (status["state"], status["job_id"], status["attempt"]) == ("running", job, 0)
    assert [(node["host"], node["ranks"]) for node in status["nodes"]] == [("n1", [0]), ("n2", [1])]
    assert status["progress"]["seconds_left"] == pytest.approx(6)
    assert 1500 < status["allocation_seconds_left"] <= 1800
    shown = rankrun("status", "--ranks", on="login").out
    assert "step 40 of 100 (40%), loss 2.5, 100 ms a step" in shown and "6 s to train" in shown

    cluster.power_off("n1")
    assert rankrun.json("status", on="login")["state"] == "unconfirmed"
    assert rankrun.json("list", on="login")["runs"][0]["state"] == "unconfirmed"
    os.utime(rankrun.run_dir / "events.jsonl", (0, 0))
    assert rankrun.json("status", on="login")["state"] == "lost"


def test_every_view_reads_a_run_that_was_killed_in_mid_write(rankrun, gpus):
    job = rankrun.start(FAST, *SHELL, "echo step 3 loss 1.5; printf 'step 4 lo'; sleep 600")
    await_status(rankrun, lambda it: it["ranks"] and it["ranks"][0]["gpu"] and it["progress"])
    launchers = [job.process, *job.process.children()]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in launchers:
            process.send_signal(number)
    assert await_status(rankrun, lambda it: it["state"] != "running")["state"] == "lost"
    for path in rankrun.run_dir.rglob("*"):
        if path.suffix in (".jsonl", ".csv", ".json") or path.parent.name == "index":
            path.write_bytes(path.read_bytes()[:-5])
    status = rankrun.json("status")
    assert (status["state"], status["ranks"][0]["state"], status["progress"]["loss"]) == (
        "lost",
        "lost",
        1.5,
    )
    assert rankrun("logs", "-f").out == "[0] step 3 loss 1.5\n[0] step 4 lo\n"
    assert "without recording an outcome" in rankrun("report", "-o", "-").out
    (rankrun.run_dir / "events.jsonl").write_text("")
    assert "no rank has started" in rankrun("status", next(rankrun.runs.iterdir())).out


def test_a_real_trainers_bar_and_losses(rankrun):
    rankrun.write(
        "t.py",
        """
        import torch, transformers

        class Model(torch.nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).square().mean()}

        options = dict(max_steps=12, logging_steps=4, eval_strategy="steps", save_strategy="no")
        data = [{"x": torch.ones(2)}] * 24
        arguments = transformers.TrainingArguments("out", use_cpu=True, **options)
        trainer = transformers.Trainer(Model(2, 1), arguments, train_dataset=data, eval_dataset=data)
        trainer.train()
        open("loss", "w").write(str([it["loss"] for it in trainer.state.log_history if "loss" in it][-1]))
        """,
    )
    rankrun("t.py", env={"HF_HUB_OFFLINE": 1})
    progress = rankrun.json("status")["progress"]
    assert (progress["step"], progress["total"]) == (12, 12)
    assert progress["loss"] == pytest.approx(
        float((rankrun.dir / "loss").read_text()), rel=1e-3, abs=1e-4
    )


def test_progress_from_events_or_the_users_pattern(rankrun):
    rankrun.write(
        "t.py",
        """
        from scalars import write_events

        print("update 1,200 of 5,000: nll=0.25")
        write_events("tb", {"eval/loss": {9: 9}, "lm loss": {n: 8 / n for n in range(1, 33)}})
        """,
    )
    env = {"PYTHONPATH": ROOT / "tests"}

    def progress(*flags):
        found = rankrun.json("status", *flags)["progress"]
        return found and (found["step"], found["total"], found["loss"])

    pattern = r"update (?<step>[\d,]+) of (?<total>[\d,]+): nll=(?<loss>\S+)$"
    rankrun("t.py", env=env)
    assert progress() is None
    assert progress("--events=tb") == (32, None, 0.25)
    assert progress("--pattern", pattern) == (1200, 5000, 0.25)
    assert "name a group" in rankrun("status", "--pattern=x", code=2).err
    rankrun("t.py", "--tensorboard-dir", "tb", env=env)
    assert progress() == (32, None, 0.25)
    rankrun.write("job.yaml", f"command: [python, t.py]\nmetrics: {{pattern: '{pattern}'}}")
    rankrun("run", "job.yaml", env=env)
    assert progress() == (1200, 5000, 0.25)
    rankrun("--set=metrics.events=tb", "--no-python", "true")
    assert progress() is None, "those events are an earlier run's"


def test_a_nan_a_slowdown_and_outliers_are_flagged(rankrun, gpus):
    for index in range(4):
        gpus.set(index, busy=8 if index == 1 else 95, celsius=88 if index == 2 else 60)
    gpus.set(2, throttle=0x20)
    gpus.set(3, throttle=0x4)
    steps = [
        megatron(n, math.nan if n == 18 else 2.5, 100 if n < 15 else 150) for n in range(1, 21)
    ]
    for rank in range(4):
        rankrun.write(f"said{rank}", "".join(steps) if rank < 3 else megatron(20, ms=400))
    rankrun.start("--nproc-per-node=4", FAST, *SHELL, "cat said$RANK; sleep 600")
    expected = {("bad_loss", None), ("slowdown", None), ("slow_rank", 3)}
    await_status(
        rankrun,
        lambda it: flags(it) == expected | {("idle_gpu", 1), ("hot_gpu", 2), ("throttled", 2)},
    )
    shown = rankrun("status").out
    assert "the loss was NaN at step 18" in shown and "steps take 150 ms, up from 100 ms" in shown
    assert re.search(r"rank 1 on \S+ keeps its GPU 8% busy, its peers 95%", shown)


def test_prometheus_reads_a_running_job_on_loopback(rankrun, gpus):
    gpus.set(0, busy=50)
    name = 'a "b" \\ c'
    job = rankrun.start(
        "--set=metrics.listen=0",
        f"--set=name={name}",
        FAST,
        *SHELL,
        "echo step 7 loss nan; sleep 600",
    )
    url = re.search(r"http://127\.0\.0\.1:\d+/metrics", job.await_text("/metrics").err)[0]

    def scraped(url):
        page = urllib.request.urlopen(url).read().decode()
        return {it.name: it.samples for it in text_string_to_metric_families(page) if it.samples}

    wait_until(lambda: {"rankrun_gpu_busy_ratio", "rankrun_step"} <= set(scraped(url)), "samples")
    alone = rankrun.start("status", "--listen=0").await_text("/metrics\n")
    for found in (scraped(url), scraped(alone.err.split()[-1])):
        assert found["rankrun_step"][0].value == 7 and math.isnan(found["rankrun_loss"][0].value)
        assert [it.value for it in found["rankrun_gpu_busy_ratio"]] == [0.5] + [0] * 7
        assert found["rankrun_info"][0].labels["name"] == name
    taken = f"--set=metrics.listen={url.split(':')[2].split('/')[0]}"
    assert "no metrics are served" in rankrun(taken, "--no-python", "true").err
    assert 'state="succeeded"} 1' in rankrun("status", "--prometheus").out


class Terminal:
    """A tmux of its own, 80 by 24."""

    def __init__(self, rankrun, command):
        if not shutil.which("tmux"):
            lacking("tmux")
        self.rankrun = rankrun
        self.tmux("new-session", "-d", "-x80", "-y24", f"{command}; echo exit $?; sleep 600")
        self.tmux("set", "status", "off")

    def tmux(self, *words):
        return self.rankrun.spawn("tmux", "-u", "-f/dev/null", "-Stmux", *words).wait().out

    def shows(self, pattern, *keys):
        for key in keys:
            self.tmux("send-keys", key)
        screens = []

        def found():
            screens.append(self.tmux("capture-pane", "-p"))
            return re.search(pattern, screens[-1], re.M)

        try:
            wait_until(found, pattern, timeout=60)
        except AssertionError:
            pytest.fail(f"{pattern} is not in:\n{screens[-1]}")
        return screens[-1]


def test_top_follows_a_live_run_with_log_and_stack_one_key_away(rankrun, gpus):
    rankrun.write(
        "t.py",
        """
        import itertools, os, time

        def train():
            for step in itertools.count(1):
                print(f"\\x1b[2Jstep {step} loss {9 / step:.3f} on rank {os.environ['RANK']}")
                time.sleep(0.05)

        train()
        """,
    )
    gpus.set(1, busy=93, used_mb=61440, celsius=71)
    rankrun.write("job.yaml", "command: [python, -u, t.py]\nprocs_per_node: 2")
    rankrun.start("run", "job.yaml", FAST)
    rankrun.rank_process(1)
    top = Terminal(rankrun, "rankrun top")
    screen = top.shows(r"^ 1 +\S+ +running +93% +60G +71 +\d+% +\d+M +\ds +step \d+ loss")
    assert "2 ranks on 1 node" in screen and re.search("[\u2801-\u28ff]", screen)
    top.shows(r"Log of rank 1\n(.*on rank 1\n)+", "Down", "l")
    top.shows(r"^step 1 loss 9.000 on rank 1", "g")
    top.shows(r"Stack of rank 1\n(.*\n)*.*train", "s")
    top.shows(r"member +0-1 +\d+%", "Escape", "Tab")
    rankrun("stop")
    top.shows("stopped by|cancelled|stopped")
    top.tmux("resize-window", "-x12", "-y2")
    top.shows("exit 0", "q")
    assert "needs a terminal" in rankrun("top", code=2).err


def test_views_of_1024_ranks(rankrun):
    rankrun("--no-python", "true")
    write_large_run(rankrun.dir / "large", rankrun.run_dir, steps=50, samples=5)
    assert flags(rankrun.json("status", "large")) == {("idle_gpu", IDLE_RANK)}
    (line,) = rankrun("logs", "large", "--fold", "-n1").out.splitlines()
    assert line.startswith("[ranks 0-1023]  iteration       50/")
    top = Terminal(rankrun, "rankrun top large")
    top.shows(r"1024 ranks on 128 nodes\n(.*\n)+1/1024 .* q quit")
    top.shows(r"^ 1023 +gpu127 .*\n1024/1024", "G")
    top.shows(r"^ 512 +gpu064 (.*\n)+513/1024", "512")
    top.shows(r"^ gpu064 +member +512-519 (.*\n)+65/128", "Tab")
    top.shows(rf"LAST OUTPUT\n!{IDLE_RANK} +gpu097 +done +9% .*\n\n", "Tab", "f")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "\n"


def in_chromium(rankrun, path, *more):
    browser = shutil.which("chromium") or lacking("chromium")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    words = [browser, "--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]
    words += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={rankrun.dir}/profile"]
    words += ["--no-sandbox"] * (os.geteuid() == 0)
    return rankrun.spawn(*words, *more, f"file://{path}").wait().out


def test_the_report_in_a_browser(rankrun, gpus):
    markup = "</pre><script>document.title='x'</script><img src=x>&amp;"
    rankrun.write(
        "t.py",
        f"""
        import glob, os, time

        life, run = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), os.environ["RUN"]
        for step in range(1 + 5 * life, 11 + 5 * life):
            print(f"step {{step}} loss {{9 / step}}", flush=True)
            time.sleep(0.03)
        while not glob.glob(run + "/monitor/ranks/*"):
            time.sleep(0.02)
        # The report follows rank 0, which another rank's failure could cut short.
        while os.environ["RANK"] != "0":
            time.sleep(60)
        raise ValueError({markup!r})
        """,
    )
    rankrun.write(
        "job.yaml",
        """
        command: [python, t.py, "--lr=${LR:-1}"]
        env: {RUN: "{run_dir}", HF_TOKEN: hf_averysecretvalue}
        bind: {gpu: one}
        restart: {max: 1, backoff: 1ms}
        """,
    )
    rankrun("run", "job.yaml", FAST, code=1)
    earlier = rankrun.json("status")["id"]
    rankrun("run", "job.yaml", FAST, code=1, env={"LR": 2})
    made = rankrun.json("report")
    assert made["compared_with"] == earlier
    assert [(it["name"], it["here"]) for it in made["differences"]] == [
        ("command", "python t.py --lr=2"),
        ("$LR", "2"),
    ]

    page = Page(in_chromium(rankrun, made["path"], "--dump-dom"))
    order = ["failed", f"ValueError: {markup}", "useful", "repeated", "6 to 15", "Loss", "GPU use"]
    order += ["Placement", "GPU 0", "bind.one_gpu", f"Differences from run {earlier}", "--lr=1"]
    assert re.search(".*".join(map(re.escape, order)), page.text, re.S), page.text
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link"}
    assert not any({"src", "href"} & set(attributes) for _, attributes in page.tags)
    lines = [it["class"] for tag, it in page.tags if tag == "polyline"]
    assert lines[:4] == ["other", "other", "tone0", "tone1"] and "averysecret" not in page.text


def test_pruning_takes_only_old_records_and_only_when_told(rankrun):
    def run(*flags, days_ago):
        rankrun(*flags, "--no-python", "true")
        events = rankrun.run_dir / "events.jsonl"
        os.utime(events, (0, events.stat().st_mtime - days_ago * 86400))
        return rankrun.run_dir

    old, with_checkpoint = run(days_ago=40), run(days_ago=40)
    named, recent = run("--run-dir=mine", days_ago=40), run(days_ago=1)
    for name in ("model.pt", "logs/train.log"):
        (with_checkpoint / name).write_text("precious")
    rankrun.start("--no-python", "sleep", "600")
    wait_until(lambda: rankrun.run_dir != recent, "the next run")
    live = rankrun.run_dir

    assert "--older-than" in rankrun("prune", code=2).err
    assert "with a unit" in rankrun("prune", "--older-than=30", code=2).err
    assert "Would remove 2 runs" in rankrun("prune", "--older-than=30d", "--dry-run").out
    assert len(rankrun.json("prune", "--older-than=30d", "--keep=4")["runs"]) == 1
    assert not old.exists() and (with_checkpoint / "job.json").exists()
    rankrun("prune", "--older-than=30d")
    left = sorted(str(path.relative_to(with_checkpoint)) for path in with_checkpoint.rglob("*"))
    assert left == ["logs", "logs/train.log", "model.pt"] and named.exists() and recent.exists()
    rankrun("prune", "--keep=0", "--everywhere")
    assert sorted(rankrun.runs.iterdir()) == sorted([with_checkpoint, live]) and not named.exists()
    assert json.loads(rankrun("status", "--json").out)["state"] == "running"


def test_the_progress_of_real_trainers(rankrun):
    folder, wrong = shared_data("progress"), {}
    for label in verdicts.labels(folder):
        rankrun("--no-python", "cat", folder / label["log"])
        wrong[label["log"]] = verdicts.misread(rankrun.json("status")["progress"], label)
        assert ("%)" in rankrun("status").out) == (
            "epoch" not in label and label["totals"] != [None]
        )
    assert len(wrong) == 11 and not any(wrong.values()), wrong


def test_a_nan_that_came_and_went_in_a_long_log(rankrun):
    rankrun(
        "--no-python",
        "python",
        "-c",
        "for n in range(400_000): print('step', n, 'loss', 'nan' if n == 123_456 else 2.5)",
    )
    assert [
        flag["text"] for flag in rankrun.json("status")["flags"] if flag["kind"] == "bad_loss"
    ] == ["the loss was NaN at step 123456"]


def test_top_shows_one_role_at_a_time(rankrun):
    job = RoleJob(rankrun, "local")
    job.write(SERVER, TRAINER)
    job.start().await_text("trainer is up")
    top = Terminal(rankrun, "rankrun top")
    top.shows(r"server ready +trainer running(.*\n)+.*trainer is up")
    top.shows(r"Log of rank 0\nserver is up", "r", "l")
    job.finish()
