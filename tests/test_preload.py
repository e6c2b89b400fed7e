"""A forked rank behaves as a fresh one, or preloading steps aside and says why."""

import gzip
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile

import pytest

import machines
from harness import ROOT, lacking, named, wait_until

# Says everything about itself that must not depend on how it was started.
REPORT = """
    import atexit, json, multiprocessing, os, resource, signal, sys, threading, traceback
    import library, helper

    def child(queue):
        queue.put([__name__, sys.argv, os.environ["RANK"]])

    if __name__ == "__main__":
        queue = multiprocessing.get_context("spawn").SimpleQueue()
        process = multiprocessing.get_context("spawn").Process(target=child, args=[queue])
        process.start()
        process.join()
        per_run = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")
        streams = [sys.stdin, sys.stdout, sys.stderr]
        print(json.dumps({
            "env": {name: name in per_run or value for name, value in os.environ.items()},
            "argv": [sys.argv, sys.orig_argv, sys.path, sys.executable, str(sys.flags)],
            "main": [__file__, sorted(globals()), __spec__ and __spec__.name, os.getcwd()],
            "stack": traceback.format_stack(),
            "streams": [[s.fileno(), s.isatty(), s.encoding, s.line_buffering, s.seekable()] for s in streams],
            "signals": [str(signal.getsignal(number)) for number in range(1, 32)],
            "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
            "process": [os.getsid(0) == os.getpid(), open("/proc/self/comm").read(), os.umask(0)],
            "limits": [resource.getrlimit(resource.RLIMIT_NOFILE), list(os.sched_getaffinity(0))],
            "threads": threading.active_count(),
            "spawned": queue.get(),
        }, sort_keys=True))
        atexit.register(print, "the program's atexit")
        exec(sys.argv[1])
"""
LIBRARY = """
    import atexit, os, sys
    PID = os.getpid()
    os.environ["SET_BY_IMPORT"] = str(len(dict(os.environ)) > 0)
    print("imported", file=sys.stderr)
    atexit.register(print, "the library's atexit")
"""
NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
WHO = "import library, os; print('forked' if library.PID != os.getpid() else 'fresh')"


@pytest.fixture
def install(rankrun):
    """Puts a module into an environment of the test's own, which the ranks then use."""
    rankrun.spawn(sys.executable, "-m", "venv", "--without-pip", "venv").wait()
    rankrun.env["PATH"] = f"{rankrun.dir}/venv/bin:/usr/bin:/bin"
    rankrun.env["XDG_CACHE_HOME"] = rankrun.dir / "cache"
    (packages,) = rankrun.dir.glob("venv/lib/*/site-packages")
    rankrun.write(packages / "library.py", LIBRARY)
    return lambda name, code: rankrun.write(packages / f"{name}.py", code)


def preloaded(rankrun):
    return [event["modules"] for event in rankrun.events("preloaded")]


@pytest.mark.parametrize(
    ("form", "ending", "code"),
    [
        ("t.py", "pass", 0),
        ("-m t", "sys.exit(7)", 7),
        ("t.py", "raise KeyError('caf\udce9')", 1),
        ("-m t", "raise KeyboardInterrupt", 130),
        ("--run-path t.py", "sys.exit('message')", 1),
    ],
)
def test_a_forked_rank_is_a_fresh_one(rankrun, install, form, ending, code):
    rankrun.write("t.py", REPORT)
    rankrun.write("helper.py", "")
    ranks, seen = (2 if code == 0 else 1), []
    for flags in ([], ["--preload=auto"]):
        words = [*form.split(), ending, "${local_rank}", "a b"]
        rankrun(*flags, f"--nproc-per-node={ranks}", *words, code=code)
        logs = [rankrun.log(rank, stream) for rank in range(ranks) for stream in ("out", "err")]
        assert "the program's atexit" in logs[0]
        seen.append(logs)
    assert preloaded(rankrun) == [["library"]]
    assert seen[0] == seen[1]


def test_training_is_bit_equal(rankrun):
    def train(*flags):
        folder = f"--checkpoints=saved-{len(flags)}"
        return rankrun(
            *flags, "--nproc-per-node=2", ROOT / "examples/ddp/train.py", "--steps=40", folder
        )

    plain, forked = train(), train("--preload=auto")
    assert preloaded(rankrun) == [["torch"]]
    assert "weights" in plain.out and forked.out == plain.out
    assert re.search(r"start: .*import \d", forked.err) and "leak" not in forked.err


def test_seeds_threads_and_data_loaders_with_real_libraries(rankrun):
    rankrun.write(
        "t.py",
        """
        import json, random, numpy, torch
        if __name__ == "__main__":
            loaded = list(map(int, torch.utils.data.DataLoader(range(4), num_workers=2)))
            draws = [random.random(), numpy.random.rand(), torch.rand(1).item()]
            print(json.dumps([torch.get_num_threads(), loaded, (torch.ones(300, 300) @ torch.ones(300)).sum().item(), draws]))
        """,
    )
    done = rankrun("--preload=torch", "--nproc-per-node=3", "t.py", env={"OMP_NUM_THREADS": 2})
    said = [json.loads(line) for line in done.out.splitlines()]
    assert preloaded(rankrun) == [["torch"]]
    assert [rank[:3] for rank in said] == [[2, [0, 1, 2, 3], 90000]] * 3
    assert len({draw for rank in said for draw in rank[3]}) == 9


def test_one_import_serves_every_attempt_and_own_code_is_read_afresh(rankrun, install):
    rankrun.write("mine.py", "VERSION = 1")
    rankrun.write(
        "t.py",
        """
        import library, mine, sys
        print(library.PID, mine.VERSION)
        with open("mine.py", "a") as file:
            file.write("; VERSION += 1")
        sys.exit(mine.VERSION < 3)
        """,
    )
    lines = rankrun("--preload=auto", "--max-restarts=2", "t.py").out.splitlines()
    said = [line.split() for line in lines if "atexit" not in line]
    assert [version for _, version in said] == ["1", "2", "3"] and len(
        {pid for pid, _ in said}
    ) == 1
    rankrun.write("mine.py", "VERSION = 1")
    named = rankrun("--preload=library,mine", "--max-restarts=2", "t.py").out
    assert re.findall(r" (\d)\n", named) == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("import os; os.getenv('LOCAL_RANK')", "it reads LOCAL_RANK"),
        ("import os; 'TORCHELASTIC_RESTART_COUNT' in os.environ", "it reads TORCHELASTIC_RESTART"),
        ("import os; os.environ.get('LATE')", "the program sets LATE before"),
        (
            "import _thread, time; _thread.start_new_thread(time.sleep, (999,))",
            "it starts a thread",
        ),
        ("import subprocess; P = subprocess.Popen(['sleep', '999'])", "it starts a process"),
        ("import socket; S = socket.socket()", "it opens a socket"),
        ("import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)", "it initialises the GPU driver"),
        (
            "import os; 'RANK' in dict(os.environ) or os.abort()",
            "killed by SIGABRT while importing",
        ),
    ],
)
def test_an_unsafe_module_is_left_to_the_ranks(rankrun, install, code, why):
    if not shutil.which("cc"):
        lacking("a C compiler")
    # A stand-in for the driver: as the real one, it answers 3 until cuInit.
    driver = "int up; int cuInit(int f) { up = 1; return 0; } int cuDeviceGetCount(int *n) { return up ? 0 : 3; }"
    build = [
        "cc",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        "-o",
        "libcuda.so.1",
        "-x",
        "c",
        "-",
    ]
    subprocess.run(build, input=driver, text=True, cwd=rankrun.dir, check=True)
    install("unsafe", f"{code}\nimport os; PID = os.getpid()")
    install("loads_only", "import ctypes; ctypes.CDLL('libcuda.so.1')")
    script = f"import os, loads_only\nos.environ['LATE'] = '1'\nimport unsafe\n{WHO}\nassert unsafe.PID == os.getpid()"
    flags = ["--preload=auto", "--nproc-per-node=2"]
    done = rankrun(*flags, rankrun.write("t.py", script), env={"LD_LIBRARY_PATH": rankrun.dir})
    assert re.search(f"unsafe is not preloaded: .*{why}", done.err)
    assert preloaded(rankrun) == [["loads_only", "library"]] and done.out.count("forked") == 2


@pytest.mark.parametrize(
    ("more", "ways", "why"),
    [
        (
            "wrap: {ranks: [first], with: [env]}",
            ["fresh", "forked"],
            "preloading is disabled for rank 0",
        ),
        ("env: {OMP_NUM_THREADS: '1{local_rank}'}", ["fresh"] * 2, "OMP_NUM_THREADS differs"),
        ("hooks: {before: 'export PYTHONWARNINGS=ignore X=1'}", ["forked"] * 2, ""),
    ],
)
def test_ranks_that_cannot_be_forked_start_the_plain_way(rankrun, install, more, ways, why):
    rankrun.write("t.py", WHO)
    text = f"command: [python, t.py]\nprocs_per_node: 2\npreload: [library]\n{more}"
    assert why in rankrun("run", rankrun.write("job.yaml", text)).err
    assert [rankrun.log(rank).split()[0] for rank in (0, 1)] == ways


@pytest.mark.parametrize(
    ("env", "first", "seen"),
    [
        ({}, "", "True None"),
        ({}, f"os.environ.setdefault('{NVML_CHECK}', '1')", "True 1"),
        ({NVML_CHECK: 0}, "", "False 0"),
    ],
)
def test_imports_ask_nvml_whether_there_is_a_gpu(rankrun, gpus, env, first, seen):
    # The stand-in has no CUDA behind it, so only NVML can find a GPU.
    rankrun.write("probe.py", f"import os, torch\n{first}\nHAS_GPU = torch.cuda.is_available()")
    rankrun.write("t.py", f"import os, probe\nprint(probe.HAS_GPU, os.getenv('{NVML_CHECK}'))")
    assert rankrun("--preload=probe", "t.py", env=env).out.strip() == seen
    assert preloaded(rankrun) == [["probe"]]


def test_a_package_that_a_hook_installs_is_the_one_that_runs(rankrun, install):
    path = install("fresh", "VERSION = 1")
    hook = f"until pgrep -P $PPID rankrun-preload; do sleep 0.1; done; echo VERSION = 22 >{path}.new; mv {path}.new {path}"
    rankrun.write("t.py", "import fresh; print(fresh.VERSION)")
    rankrun.write("job.yaml", f"command: [python, t.py]\npreload: auto\nhooks: {{once: '{hook}'}}")
    rankrun("run", "job.yaml")
    assert rankrun.log(0) == "22\n"


def test_supervision_holds_when_the_preloader_dies(rankrun, install):
    rankrun.write("t.py", f"{WHO}\nos.system('setsid sleep 999 &')\nimport time; time.sleep(999)")
    flags = ["--preload=library", "--nproc-per-node=2", "--max-restarts=1"]
    job = rankrun.start(*flags, "t.py").await_text("forked", 2)
    (preloader,) = named("rankrun-preload", rankrun.processes())
    preloader.kill()
    wait_until(lambda: not preloader.is_running(), "its end")
    assert [rank["source"] for rank in rankrun.json("stacks")["ranks"]] == ["faulthandler"] * 2
    rankrun.rank_process(1).kill()
    job.await_text("forked", 4)
    rankrun.rank_process(0).send_signal(signal.SIGSEGV)
    job.wait(139)
    assert rankrun.cause["rank"] == 0 and rankrun.processes() == []


@pytest.mark.parametrize("victim", ["guard", "worker"])
def test_forked_ranks_go_with_a_killed_launcher(rankrun, install, victim):
    job = rankrun.start(
        "--preload=library", rankrun.write("t.py", f"{WHO}; input()"), stdin=subprocess.PIPE
    )
    job.await_text("forked")
    (job.process if victim == "guard" else job.process.children()[0]).kill()
    rankrun.await_no_survivor()


def test_a_spare_is_warm(rankrun, cluster, install):
    rankrun.write("t.py", f"{WHO}; import time; time.sleep(999)")
    job = rankrun.start("--hosts=n1,n2", "--spares=1", "--preload=auto", "t.py", on="login")
    job.await_text("forked")
    assert named("rankrun-preload", cluster.processes("n2"))


def test_a_forked_rank_is_bound_as_a_fresh_one(rankrun):
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        lacking("two CPUs")
    tree = machines.Sysfs(rankrun.dir / "m")
    tree.numa_nodes(*cpus[:2])
    for numa in (0, 1):
        tree.pci("pci0000:00", f"0000:0{2 - numa}:00.0", machines.NVIDIA_GPU, numa)
    rankrun.write(
        "t.py",
        """
        import os, torch
        torch.ones(500, 500) @ torch.ones(500, 500)
        in_worker = lambda _: os.sched_getaffinity(0)
        for cpus in torch.utils.data.DataLoader([0], num_workers=1, collate_fn=in_worker):
            print(*os.sched_getaffinity(0), *cpus, os.environ["CUDA_VISIBLE_DEVICES"])
        """,
    )
    flags = ["--sysroot=m", "--nproc-per-node=gpu", "--numa-binding=node", "--set=bind.gpu=one"]
    done = rankrun(*flags, "--preload=torch", "t.py", env={"OMP_NUM_THREADS": 2})
    assert preloaded(rankrun) == [["torch"]] and "preload:" not in done.err
    seen = [rankrun.log(rank).split() for rank in (0, 1)]
    assert [each[:2] for each in seen] == [[str(cpus[1])] * 2, [str(cpus[0])] * 2]
    assert seen[0][2] != seen[1][2]


DRAW = "import random, numpy, torch; print(random.random(), numpy.random.rand(), torch.rand(1))"


@pytest.mark.parametrize(
    "seeding",
    [
        "import random; random.seed(1)",
        "import numpy; numpy.random.seed(1)",
        "import torch; torch.manual_seed(1)",
    ],
)
def test_a_seed_that_an_import_sets_holds_in_the_rank(rankrun, seeding):
    rankrun.write("seeding.py", seeding)
    rankrun.write("t.py", f"import seeding; {DRAW}")
    fresh, done = rankrun("t.py").out.split(), rankrun("--preload=seeding", "t.py")
    assert len(set(fresh) & set(done.out.split())) == 1
    assert "seeding is not preloaded: it seeds" in done.err


@pytest.mark.parametrize(
    ("before", "how"),
    [
        ("from dotenv import load_dotenv; load_dotenv()", "fresh"),
        ("os.environ.update(dict([('CHOICE', 'mine')]))", "fresh"),
        ("def prepare():\n  os.environ['CHOICE'] = 'mine'\nprepare()", "fresh"),
        ("sys.path.insert(0, os.environ['PWD'] + '/other-packages')", "fresh"),
        (
            "here = os.path.dirname(__file__)\nsys.path.insert(0, here + '/other-packages')",
            "forked",
        ),
    ],
)
def test_an_import_sees_what_the_program_did_before_it(rankrun, install, before, how):
    install("dotenv", "import os\ndef load_dotenv(): os.environ['CHOICE'] = 'mine'")
    install("chosen", "import os; PID, CHOICE = os.getpid(), os.environ.get('CHOICE')")
    rankrun.write("other-packages/chosen.py", "import os; PID, CHOICE = os.getpid(), 'mine'")
    report = "print(chosen.CHOICE, 'fresh' if chosen.PID == os.getpid() else 'forked', sys.path)"
    rankrun.write("t.py", f"import library, os, sys\n{before}\nimport chosen\n{report}")
    rankrun.env["PWD"] = rankrun.dir
    path, done = rankrun("t.py").out.split(" ", 2)[2], rankrun("--preload=auto", "t.py")
    assert done.out == f"mine {how} {path}"
    assert bool(re.search("warning: .*chosen", done.err)) == (how == "fresh")
    assert "library" in preloaded(rankrun)[0]


def test_each_rank_has_its_own_offset_in_a_file_that_an_import_opened(rankrun, install):
    rankrun.write("data", "abcdef")
    install("reading", "file = open('data', 'rb', buffering=0); file.read(2)")
    install("writing", "file = open('written', 'w')")
    rankrun.write("t.py", "import reading, writing; print(reading.file.read(2))")
    done = rankrun("--preload=auto", "--nproc-per-node=3", "t.py")
    assert [rankrun.log(rank) for rank in range(3)] == ["b'cd'\n"] * 3
    assert preloaded(rankrun) == [["reading"]] and "writing is not preloaded" in done.err


def test_imports_in_functions_that_always_run_are_found(rankrun, install):
    install("optional", "")
    rankrun.write(
        "t.py",
        f"import sys\ndef main():\n  {WHO}\n  if True: return\n  import optional\nsys.exit(main())",
    )
    done = rankrun("--preload=auto", "t.py")
    assert "forked" in done.out and "rankrun: preloaded library\n" in done.err


HIDDEN = """
    import importlib, importlib.util, os, sys
    importlib.util.find_spec("only_sought")
    vars(os)["environ"].__setitem__("LATE", "1")
    for name in sys.argv[1:]:
        module = importlib.import_module(name)
        print(name, "fresh" if module.PID == os.getpid() else "forked")
"""


def test_auto_learns_from_earlier_runs_of_the_same_command(rankrun, install):
    install("only_sought", "")
    for name, code in [
        ("safe", ""),
        ("reads", "os.getenv('LATE')"),
        ("listens", "S = __import__('socket').socket()"),
    ]:
        install(name, f"import os; PID = os.getpid(); {code}")
    rankrun.write("t.py", HIDDEN)
    words = ["--preload=auto", "t.py", "reads", "listens", "safe"]
    first, second, third = (rankrun(*words) for _ in range(3))
    assert "preloaded nothing" in first.err and "forked" not in first.out
    for later in (second, third):
        assert later.out == "reads fresh\nlistens fresh\nsafe forked\n"
        assert (
            "preloaded safe\n" in later.err
            and "listens is not preloaded: it opens a socket" in later.err
        )
    assert "preloaded nothing" in rankrun("--preload=auto", "t.py", "reads").err


def test_auto_learns_while_the_first_attempt_runs(rankrun, install):
    install("hidden", "import os; PID = os.getpid(); open(f'imported-by-{PID}', 'w').close()")
    rankrun.write("t.py", HIDDEN + "    __import__('time').sleep(999)")
    started = rankrun.start("--preload=auto", "t.py", "hidden").await_text("hidden fresh")
    (preloader,) = named("rankrun-preload", rankrun.processes())
    wait_until((rankrun.dir / f"imported-by-{preloader.pid}").exists, "the import")
    rankrun("restart")
    started.await_text("hidden forked")


def test_an_edit_of_what_precedes_an_import_is_noticed(rankrun, install):
    install("chosen", "import os; CHOICE = os.environ.get('CHOICE')")
    script = "import os\n%s\nimport chosen\nassert chosen.CHOICE"
    rankrun.write("t.py", script % "")
    started = rankrun.start("--preload=auto", "--hold=5m", "t.py").await_text("held for")
    rankrun.write("t.py", script % "os.environ['CHOICE'] = 'mine'")
    rankrun("restart")
    started.wait()


@pytest.mark.parametrize(
    ("code", "enabled"), [("gc.disable()", False), ("assert gc.isenabled()", True)]
)
def test_what_an_import_asks_of_the_collector_holds(rankrun, install, code, enabled):
    install("tuning", f"import gc; {code}")
    done = rankrun(
        "--preload=auto", rankrun.write("t.py", "import gc, tuning; print(gc.isenabled())")
    )
    assert done.out == f"{enabled}\n" and preloaded(rankrun) == [["tuning"]]


@pytest.mark.parametrize("flag", ["--preload=auto", "--hang-timeout=5m"])
def test_a_quick_exit_after_an_exception_loses_nothing(rankrun, install, flag):
    install("logs", "file = open('appended', 'a')")
    rankrun.write(
        "t.py",
        """
        import atexit, ctypes, gzip, logs, sys, threading, zipfile
        logs.file.write("kept")
        plain, packed, archive = open("plain", "w"), gzip.open("packed", "wt"), zipfile.ZipFile("archive", "w")
        plain.write("kept"), packed.write("kept"), archive.writestr("name", "kept")
        ctypes.CDLL(None).printf(b"from C")
        threading.Timer(0.2, print, ["thread"]).start()
        atexit.register(print, "atexit")
        if sys.argv[1:]:
            sys.excepthook = lambda *_: sys.exit(7)
        raise ValueError
        """,
    )
    quick = rankrun(flag, "t.py", code=1, env={"PYTHONVERBOSE": 1})
    assert sorted(re.findall("from C|thread|atexit", quick.out)) == ["atexit", "from C", "thread"]
    assert "# cleanup" not in quick.err
    assert [(rankrun.dir / name).read_text() for name in ("plain", "appended")] == ["kept"] * 2
    assert gzip.decompress((rankrun.dir / "packed").read_bytes()) == b"kept"
    assert zipfile.ZipFile(rankrun.dir / "archive").read("name") == b"kept"
    assert "# cleanup" in rankrun(flag, "t.py", "own hook", code=7, env={"PYTHONVERBOSE": 1}).err
