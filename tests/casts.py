"""What the tests and the benchmark of roles share."""

import json
import shutil
import textwrap

from harness import ROOT, wait_until

SERVER = """
    server:
      service: true
      ports: [http]
      command: [python3, actor.py, serve]
      ready: {http: /health}
"""
TRAINER = """
    trainer:
      needs: [server]
      command: [python3, actor.py, call, "{server.url.http}"]
"""
ROUTED = """
    router:
      service: true
      needs: [server]
      ports: [http]
      command: [python3, actor.py, serve, "{server.url.http}"]
      ready: {tcp: http}
    trainer:
      needs: [router]
      command: [python3, actor.py, call, "{router.url.http}"]
"""


class RoleJob:
    """A job of `tests/roles/actor.py` in one place: local, ssh or slurm."""

    def __init__(self, rankrun, place):
        self.rankrun, self.place, self.dir = rankrun, place, rankrun.dir
        self.on = None if place == "local" else "login"
        shutil.copy(ROOT / "tests/roles/actor.py", self.dir)

    def write(self, *roles, top=""):
        text = "".join(textwrap.indent(textwrap.dedent(role), "  ") for role in roles)
        common = "procs_per_node: 1\nforward_env: ['*']\n"
        self.rankrun.write("job.yaml", f"{common}{textwrap.dedent(top)}\nroles:{text}")

    def start(self, *words, **options):
        """`roles.` may be left out of the words `ROLE.KEY=VALUE`."""
        words = [f"--set=roles.{word}" if "." in word.split("=")[0] else word for word in words]
        how = {
            "local": ["run"],
            "ssh": ["run", "--hosts=n[1-3]"],
            "slurm": ["submit", "--follow", "--gpus-per-node=4"][: 3 if self.has_gpus else 2],
        }
        self.launcher = self.rankrun.start(
            *how[self.place], "job.yaml", *words, on=self.on, **options
        )
        return self.launcher

    @property
    def has_gpus(self):
        return "STAND_IN_GPUS" in self.rankrun.env

    def __call__(self, *words, **options):
        return self.rankrun(*words, on=self.on, **options)

    def json(self, *words):
        return self.rankrun.json(*words, on=self.on)

    def seen(self, name, rank=0, other_than=None):
        """What a rank was given. With `other_than`, it waits for a later process than that one."""
        path = self.dir / f"seen/{name}.{rank}"

        def read():
            ended = self.launcher.popen.poll() is not None
            facts = path.exists() and json.loads(path.read_text())
            assert facts or not ended, self.launcher.out + self.launcher.err
            return facts != other_than and facts

        return wait_until(read, f"rank {rank} of {name}")

    def do(self, name, text, rank=0):
        self.rankrun.write("partial", text).rename(self.dir / f"do.{name}.{rank}")

    def order(self, what):
        lines = (self.dir / "order").read_text().splitlines()
        return [line.split()[1] for line in lines if line.split()[0] == what]

    def roles(self):
        return {role["name"]: role for role in self.json("status").get("roles", [])}

    def await_phase(self, name, phase):
        wait_until(lambda: self.roles().get(name, {}).get("phase") == phase, f"{name} {phase}")

    def finish(self):
        self.rankrun.write("finish", "")
        return self.launcher.wait()
