"""A real cluster on one machine: Slurm, munge and sshd on hosts in namespaces.

The hosts are `login` and `n1`, `n2`, ... Each has its own name, processes, /etc/hosts, /dev/shm and
`cluster.local` folder, and two networks: eth0 (10.77.0.0/16 and fd77::/64) and eth1
(10.78.0.0/16). Nothing is routed out. The namespaces have no names and end when this process does,
so nothing is left on the machine. It needs root.

With `overlay`, each host has that tree's /usr laid over its own, which gives it Slurm 24.11, and
Slurm runs as sites run it: it tracks processes by cgroup, and a step can open only its own GPUs.
Otherwise it is this machine's Slurm 22.05, without cgroups.
"""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil

from harness import wait_until

CGROUPS = Path("/sys/fs/cgroup")
CONTROLLERS = ("freezer", "devices")

# A host's first process. It reaps orphans, and the end of its stdin ends the whole host.
INIT = r"""
set -e
dir=$1 host=$2 services=$3 overlay=$4
hostname "$host"
if [ -n "$overlay" ]; then
    mount -t overlay overlay -o "lowerdir=$overlay/usr:/usr" /usr
    # Slurm refuses to start beside another release's plugins.
    plugins=$(echo /usr/lib/*/slurm-wlm)
    mount --bind "$overlay$plugins" "$plugins"
    mount -t tmpfs tmpfs /sys/fs/cgroup
    for controller in freezer devices; do
        mkdir /sys/fs/cgroup/$controller
        mount -t cgroup -o $controller cgroup /sys/fs/cgroup/$controller
    done
fi
for folder in /run /dev/shm "$dir/local"; do mount -t tmpfs tmpfs "$folder"; done
mount --bind "$dir/$host/hosts" /etc/hosts
mount --bind "$dir/etc/nsswitch.conf" /etc/nsswitch.conf
echo unshared
read -r _
if [[ $services == *ssh* ]]; then
    mkdir /run/sshd
    mount --bind "$dir/etc/ssh_config" /etc/ssh/ssh_config
    /usr/sbin/sshd -f "$dir/etc/sshd_config" -E "$dir/$host/sshd.log" </dev/null
fi
if [[ $services == *slurm* ]]; then
    mkdir /run/munge
    # No driver has this major number, so opening one fails with ENXIO, or EPERM where it is withheld.
    for gpu in 0 1 2 3; do mknod /run/gpu$gpu c 240 $gpu; done
    mount --bind "$dir/etc" /etc/slurm
    munged --force --key-file "$dir/munge.key" --log-file /run/munge/log \
        --seed-file /run/munge/seed </dev/null
    if [ "$host" = login ]; then slurmctld; else slurmd; fi </dev/null
fi
if [ -e "$dir/$host/rc" ]; then . "$dir/$host/rc" </dev/null >"$dir/$host/rc.log" 2>&1; fi
echo up
cat <&0 >/dev/null &
wait $!
"""

SLURM_CONF = """\
ClusterName=testbed
SlurmctldHost=login
StateSaveLocation={dir}/state
SlurmdSpoolDir={dir}/%n/spool
SlurmctldLogFile={dir}/login/slurmctld.log
SlurmdLogFile={dir}/%n/slurmd.log
TmpFS={dir}/local
ProctrackType=proctrack/{proctrack}
TaskPlugin=task/{task}
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=256
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
AuthInfo=cred_expire=5
SlurmdTimeout={slurmd_timeout}
ReturnToService=2
KillWait=15
MaxArraySize=101
SrunPortRange=61000-61999
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu,nic
NodeName=n[1-{nodes}] CPUs=8 RealMemory=4096 Gres=gpu:h100:4,nic:2
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE PriorityTier=1
PartitionName=urgent Nodes=ALL MaxTime=INFINITE PriorityTier=2
"""


def missing(ssh=True, slurm=True):
    """What this machine lacks to build a cluster, if anything."""
    if os.geteuid() != 0:
        return "root"
    path = f"{os.environ['PATH']}:/usr/sbin"
    needed = ["ip", "unshare", "nsenter"] + ["sshd"] * ssh + ["slurmd", "munged"] * slurm
    if absent := [name for name in needed if not shutil.which(name, path=path)]:
        return ", ".join(absent)
    if slurm and not all((CGROUPS / name / "cgroup.procs").exists() for name in CONTROLLERS):
        return "the freezer and devices controllers of cgroup v1"
    trial = subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True)
    return "namespaces" if trial.returncode else None


@contextlib.contextmanager
def memory_limit(size):
    """A control group of that size. Gives the file that takes pids, or None if there can be none."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    if "memory" in own:
        parents = [f"/sys/fs/cgroup/memory{own['memory']}", "/sys/fs/cgroup/memory"]
        limits = ["memory.limit_in_bytes", "memory.memsw.limit_in_bytes"]
    else:
        parents, limits = [f"/sys/fs/cgroup{own['']}"], ["memory.max", "memory.swap.max"]
    group = next(filter(Path.exists, map(Path, parents)), Path("/none")) / f"rankrun-{os.getpid()}"
    try:
        with contextlib.suppress(OSError):
            group.mkdir()
        for file in filter(Path.exists, (group / name for name in limits)):
            file.write_text("0" if file.name == "memory.swap.max" else str(size))
        yield group / "cgroup.procs" if (group / limits[0]).exists() else None
    finally:
        with contextlib.suppress(OSError):
            group.rmdir()


class Cluster:
    def __init__(self, folder, nodes=3, ssh=True, slurm=True, overlay=None):
        self.dir, self.overlay = Path(folder), overlay
        self.local = self.dir / "local"
        self.nodes = [f"n{number}" for number in range(1, nodes + 1)]
        self.hosts = ["login", *self.nodes]
        self.ssh, self.slurm = ssh, slurm
        self.holders, self.pids, self.boots = {}, {}, 0
        self.links = {}
        # Slurm's default is 300. A test of a lost node could not wait for that.
        self.slurmd_timeout = 15

    def __enter__(self):
        self._write_config()
        self._hold("switch", ["--net"], ["sh", "-c", "echo unshared; exec cat"])
        self.pids["switch"] = self.holders["switch"].pid
        self._ip("switch", [f"link add br{net} up type bridge" for net in (0, 1)])
        for host in self.hosts:
            self.boot(host)
        self.await_idle()
        return self

    def __exit__(self, *_):
        for holder in self.holders.values():
            holder.stdin.close()
        for holder in self.holders.values():
            holder.wait()
        wait_until(self._remove_cgroups, "the hosts' cgroups to be empty")

    def address(self, host, net=0):
        number = 250 if host == "login" else int(host[1:])
        return f"10.{77 + net}.0.{number}"

    def address6(self, host):
        return f"fd77::{self.address(host).rsplit('.', 1)[1]}"

    def enter(self, host, cwd=None):
        """The words that run a command on `host`. The command is a child of the first word."""
        target = ["--target", str(self.pids[host]), f"--wdns={cwd or self.dir}"]
        return ["nsenter", *target, "--net", "--uts", "--mount", "--pid"]

    def run(self, host, *argv, check=True):
        command = [*self.enter(host), *map(str, argv)]
        return subprocess.run(command, check=check, capture_output=True, text=True).stdout

    def set_names(self, host, names=None):
        """Changes what `host` resolves: {name: address, or None}. No names puts it right."""
        table = {name: self.address(name) for name in self.hosts} | (names or {})
        lines = [f"{address} {name}\n" for name, address in table.items() if address]
        (self.dir / host / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))

    @contextlib.contextmanager
    def ssh_config(self, more):
        """Adds to every host's client configuration for a while."""
        path = self.dir / "etc/ssh_config"
        plain = path.read_text()
        path.write_text(plain + more)
        try:
            yield
        finally:
            path.write_text(plain)

    def plug(self, host, up, nets=(0, 1)):
        """Pulls or restores cables. Peers see silence, not a reset."""
        state = "master br{}" if up else "nomaster"
        self._ip("switch", [f"link set {self.links[host]}-{n} {state.format(n)}" for n in nets])

    @contextlib.contextmanager
    def file_server(self, folder):
        """Serves `folder` to each host through FUSE. Gives a context in which it does not answer.

        This process goes on seeing the folder itself.
        """
        uncached = "attr_timeout=0,entry_timeout=0,negative_timeout=0"
        command = ["bindfs", "-f", "--multithreaded", "-o", uncached, folder, folder]
        servers = [subprocess.Popen([*self.enter(host), *command]) for host in self.hosts]

        def send(number):
            for server in servers:
                for process in psutil.Process(server.pid).children():
                    process.send_signal(number)
                # nsenter stops itself when its child is stopped.
                server.send_signal(signal.SIGCONT if number != signal.SIGSTOP else number)

        @contextlib.contextmanager
        def stalled():
            send(signal.SIGSTOP)
            try:
                yield
            finally:
                send(signal.SIGCONT)

        try:
            for host in self.hosts:
                mounts = Path(f"/proc/{self.pids[host]}/mounts")
                wait_until(lambda at=mounts: f" {folder} fuse" in at.read_text(), "the mount")
            yield stalled
        finally:
            send(signal.SIGKILL)
            for host, server in zip(self.hosts, servers, strict=True):
                server.wait()
                self.run(host, "umount", "--lazy", folder, check=False)

    def power_off(self, host):
        self.plug(host, False)
        os.kill(self.pids.pop(host), signal.SIGKILL)
        self.holders.pop(host).communicate()

    def boot(self, host):
        (self.dir / host / "spool").mkdir(parents=True, exist_ok=True)
        self.set_names(host)
        services = "ssh " * self.ssh + "slurm" * self.slurm
        spaces = ["--net", "--uts", "--mount", "--pid", "--cgroup", "--fork", "--mount-proc"]
        self.boots += 1
        groups = [group / f"{host}-{self.boots}" for group in self._cgroups()]
        init = ["bash", "-c", INIT, "init", self.dir, host, services, self.overlay or ""]
        holder = self._hold(host, spaces, init, groups)
        children = Path(f"/proc/{holder.pid}/task/{holder.pid}/children")
        self.pids[host] = pid = int(children.read_text())
        self.links[host] = link = f"v{self.boots}"
        switch, own = [], ["link set lo up"]
        for net in (0, 1):
            # A host that boots again keeps its hardware address, as its peers have cached it.
            mac = "02:00:" + ":".join(f"{int(n):02x}" for n in self.address(host, net).split("."))
            peer = f"peer name eth{net} address {mac} netns {pid}"
            switch.append(f"link add {link}-{net} up master br{net} type veth {peer}")
            own += [f"link set eth{net} addrgenmode none", f"link set eth{net} up"]
            own.append(f"addr add {self.address(host, net)}/16 dev eth{net}")
        self._ip("switch", switch)
        self._ip(host, [*own, f"addr add {self.address6(host)}/64 dev eth0 nodad"])
        holder.stdin.write("go\n")
        holder.stdin.flush()
        assert holder.stdout.readline() == "up\n", f"{host} did not boot"

    def restore(self):
        """Undoes whatever a test did, and ends its Slurm jobs."""
        for host in self.hosts:
            if host not in self.pids:
                self.boot(host)
            self.set_names(host)
            self.plug(host, True)
        if self.slurm:
            self.run("login", "scancel", "--me")
            self.await_idle()

    def await_idle(self):
        def idle():
            self.run("login", "scontrol", "update", "nodename=ALL", "state=resume", check=False)
            listed = self.run("login", "sinfo", "-h", "-p", "main", "-o", "%t %D", check=False)
            return listed.split() == ["idle", str(len(self.nodes))]

        if self.slurm:
            wait_until(idle, "idle nodes", timeout=120)

    def processes(self, host):
        """Everything that runs on `host`, with this machine's pids."""
        space, found = os.readlink(f"/proc/{self.pids[host]}/ns/pid"), []
        for process in psutil.process_iter():
            try:
                if os.readlink(f"/proc/{process.pid}/ns/pid") == space:
                    found.append(process)
            except OSError:
                continue
        return found

    def _cgroups(self):
        return [CGROUPS / name / self.dir.name for name in CONTROLLERS if self.overlay]

    def _remove_cgroups(self):
        for group in self._cgroups():
            for folder, _, _ in os.walk(group, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
        return not any(group.exists() for group in self._cgroups())

    def _hold(self, name, spaces, argv, cgroups=()):
        """`cgroups` become the roots of what the host sees."""
        enter = "".join(f"mkdir -p {group}; echo $$ >{group}/cgroup.procs; " for group in cgroups)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        holder = subprocess.Popen(
            ["sh", "-ec", f'{enter}exec unshare "$@"', "sh", *spaces, *argv], env=env, **pipes
        )
        self.holders[name] = holder
        assert holder.stdout.readline() == "unshared\n", f"no namespaces for {name}"
        return holder

    def _ip(self, host, lines):
        command = ["nsenter", "--target", str(self.pids[host]), "--net", "ip", "-batch", "-"]
        subprocess.run(command, input="\n".join(lines) + "\n", text=True, check=True)

    def _write_config(self):
        for name in ("etc", "local", "state"):
            (self.dir / name).mkdir(parents=True)
        key = self.dir / "ssh.key"
        if self.ssh:
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        (self.dir / "munge.key").write_bytes(os.urandom(128))
        (self.dir / "munge.key").chmod(0o600)
        client = [f"IdentityFile {key}", "StrictHostKeyChecking no", "LogLevel ERROR"]
        client += ["UserKnownHostsFile /dev/null", "KexAlgorithms curve25519-sha256"]
        server = [f"HostKey {key}", f"AuthorizedKeysFile {key}.pub", "StrictModes no"]
        # The home is local too, so that no login script runs and the real home is not written to.
        server += ["PidFile none", f"SetEnv HOME={self.local}"]
        plugins = ("cgroup", "cgroup") if self.overlay else ("linuxproc", "none")
        files = {
            "nsswitch.conf": "hosts: files",
            "ssh_config": "\n".join(client),
            "sshd_config": "\n".join(server),
            # Slurm's plugin for version 2 refuses a machine that has both versions.
            "cgroup.conf": "CgroupPlugin=cgroup/v1\nConstrainDevices=yes",
            "gres.conf": "Name=gpu Type=h100 File=/run/gpu[0-3]\nName=nic Count=2 Flags=CountOnly",
            "slurm.conf": SLURM_CONF.format(
                dir=self.dir,
                nodes=len(self.nodes),
                proctrack=plugins[0],
                task=plugins[1],
                slurmd_timeout=self.slurmd_timeout,
            ),
        }
        for name, text in files.items():
            (self.dir / "etc" / name).write_text(text + "\n")
