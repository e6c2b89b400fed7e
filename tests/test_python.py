"""The wheel's Python module."""

import sys

from harness import ROOT


def python(rankrun, code, **options):
    script = rankrun.write("use.py", code)
    return rankrun.spawn(sys.executable, script, env={"PYTHONPATH": ROOT / "python"}, **options)


def test_heartbeat_imports_nothing_of_the_rest(rankrun):
    code = """
        import sys
        before = set(sys.modules)
        import rankrun
        rankrun.heartbeat()
        assert not {"json", "subprocess", "typing", "rankrun._runs"} & (set(sys.modules) - before)
    """
    python(rankrun, code).wait()


def test_run_takes_a_dict_and_gives_the_cause(rankrun):
    rankrun.write("code/t.py", "import sys\nprint('step 2 loss 0.5', sys.argv[1:])\n1 / 0")
    code = """
        import pathlib, pytest, rankrun

        args = {"--lr": 3e-4, "--bf16": True, "--name": "${NAME}"}
        job = {"workdir": pathlib.Path("code"), "command": ["python", "t.py"], "args": args}
        run = rankrun.run(job, {"NAME": "é 🙂"})
        status = run.wait()
        assert (status.state, status.exit_code, status.step, status.loss) == ("failed", 1, 2, 0.5)
        assert (run.cause.kind, run.cause.rank) == ("exception", 0)
        assert "['--lr', '0.0003', '--bf16', '--name', 'é 🙂']" in run.logs(rank=0)
        assert rankrun.find("job").id == run.id
        run.stop()

        with pytest.raises(rankrun.Error, match="unknown key `comand`"):
            rankrun.run({"comand": "true"})
        with pytest.raises(rankrun.Error, match="needs 2 nodes"):
            rankrun.run({"command": "true", "nodes": 2})
        with pytest.warns(UserWarning, match="stays as it is"):
            sleeper = rankrun.run({"command": ["sleep", "999"], "env": {"A": "$B"}})
        with pytest.raises(TimeoutError):
            sleeper.wait(timeout=0.1)
        sleeper.stop()
        assert sleeper.wait().state == "stopped"

        sweep = rankrun.run({"command": ["sh", "-c", "exit $N"], "sweep": {"N": [0, 3]}})
        assert sweep.wait().exit_code == 3
        assert [each.status().exit_code for each in sweep.runs] == [0, 3]
    """
    python(rankrun, code).wait()


def test_submit_chains_jobs(rankrun, cluster):
    rankrun.write("job.yaml", "command: [echo, '${WORD}']")
    code = """
        import subprocess, rankrun

        first = rankrun.submit("job.yaml", {"WORD": "one"}, flags=["--hold"])
        second = rankrun.submit("job.yaml", {"WORD": "two"}, after=[first])
        assert (first.status().state, first.logs(), first.cause) == ("pending", "", None)
        subprocess.run(["scontrol", "release", first.status().job_id], check=True)
        assert second.wait().state == first.status().state == "succeeded"
        assert second.logs(rank=0) == "two\\n"
    """
    python(rankrun, code, on="login").wait()
