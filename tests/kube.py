"""A real Kubernetes cluster on the hosts of `testbed.Cluster`.

`login` runs the control plane and CoreDNS, and is the user's machine too. Each other host runs a
kubelet and containerd, and routes to the pods of the others. There is no kube-proxy, so only
headless services work, and no resource limit is enforced.

The one image holds busybox. A pod gets Python and rankrun by mounting them from this machine, and
sees nothing else of it.
"""

import hashlib
import io
import json
import os
import platform
import secrets
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import testbed
from harness import BINARY, DEV, PYTHON_BIN, wait_until

IMAGE = "localhost/test:1"
PROGRAMS = f"{DEV}/kubernetes/bin:{DEV}/containerd/usr/bin"
CNI = "/usr/lib/cni"

HOST = """
export PATH={programs}:$PATH KUBECONFIG=$dir/etc/kubeconfig
etc=$dir/etc own=$dir/$host
serve() {{ "$@" >"$own/$1.log" 2>&1 & }}
mount -t sysfs -o ro sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount --bind "$etc/resolv.conf" /etc/resolv.conf
for name in lib log; do mkdir -p "$own/$name"; mount --bind "$own/$name" /var/$name; done
echo 1 >/proc/sys/net/ipv4/ip_forward
{routes}
"""

CONTROL_PLANE = """
serve etcd --data-dir /var/lib/etcd --unsafe-no-fsync
serve kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address={address} \\
    --authorization-mode=RBAC --token-auth-file="$etc/users" --service-cluster-ip-range=10.96.0.0/24 \\
    --tls-cert-file="$etc/cert" --tls-private-key-file="$etc/key" --kubelet-preferred-address-types=InternalIP \\
    --service-account-issuer=test --service-account-key-file="$etc/key" --service-account-signing-key-file="$etc/key"
until kubectl --cache-dir=/run get --raw /readyz; do sleep 0.2; done
alone=(--kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0)
serve kube-scheduler "${{alone[@]}}"
serve kube-controller-manager "${{alone[@]}}" --root-ca-file="$etc/cert" --flex-volume-plugin-dir=/run/flex
serve coredns -conf "$etc/Corefile"
"""

NODE = """
# The kubelet must not change these, which are the whole machine's. It finds what it wants in their place.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \\
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    stand_in=$(mktemp -p /run)
    echo "${{setting#*=}}" >"$stand_in"
    mount --bind "$stand_in" "/proc/sys/${{setting%=*}}"
done
mount --make-rshared /
serve containerd --config "$own/containerd.toml"
until ctr --namespace k8s.io images import "$etc/image.tar"; do sleep 0.2; done
serve kubelet --config "$etc/kubelet.json" --kubeconfig "$KUBECONFIG" --node-ip {address}
"""

CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "{image}"
  restrict_oom_score_adj = true
  disable_apparmor = true
  disable_cgroup = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "{plugins}"
    conf_dir = "{networks}"
"""


def unified_cgroups():
    mounts = (line.split() for line in Path("/proc/self/mounts").read_text().splitlines())
    return next((Path(words[1]) for words in mounts if words[2] == "cgroup2"), None)


def missing():
    """What this machine lacks to run Kubernetes, if anything."""
    path = f"{PROGRAMS}:{CNI}:{os.environ['PATH']}:/usr/sbin"
    needed = [
        "kubelet",
        "etcd",
        "coredns",
        "containerd",
        "runc",
        "busybox",
        "host-local",
        "openssl",
    ]
    absent = ", ".join(name for name in needed if not shutil.which(name, path=path))
    no_cgroups = None if unified_cgroups() else "cgroup v2"
    return testbed.missing(ssh=False, slurm=False) or absent or no_cgroups


def archive(entries):
    """A tar file of {name: bytes, a link's target, or None for a directory}."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, content in entries.items():
            entry = tarfile.TarInfo(name)
            entry.mode = 0o1777 if name == "tmp" else 0o755
            if isinstance(content, bytes):
                entry.size = len(content)
            else:
                entry.type = tarfile.SYMTYPE if content else tarfile.DIRTYPE
                entry.linkname = content or ""
            tar.addfile(entry, io.BytesIO(content) if entry.size else None)
    return packed.getvalue()


def image():
    """As `docker save` writes one. Its command serves for the pods' sandboxes too."""
    layer = archive(
        dict.fromkeys(["usr", "usr/bin", "etc", "root", "tmp", "app"])
        | {name: f"usr/{name}" for name in ("bin", "lib", "lib64")}
        | {"usr/bin/busybox": Path(shutil.which("busybox")).read_bytes()}
        | {"etc/passwd": b"root:x:0:0::/root:/bin/sh\n"}
    )
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"Cmd": ["/bin/busybox", "sleep", "1000000"], "WorkingDir": "/app"},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config", "Layers": ["layer"], "RepoTags": [IMAGE]}]
    texts = {"config": config, "manifest.json": manifest}
    return archive({name: json.dumps(it).encode() for name, it in texts.items()} | {"layer": layer})


def pod_spec(volume):
    """Gives the container `rankrun` this machine's programs, and the folder `volume` as /data."""
    folders = [Path("/usr"), BINARY.parent, Path(sys.prefix), Path(sys.base_prefix)]
    mounts = list(({folder: folder for folder in folders} | {volume: "/data"}).items())
    path = f"{BINARY.parent}:{PYTHON_BIN}:/usr/bin"
    container = {
        "name": "rankrun",
        "env": [{"name": "PATH", "value": path}, {"name": "OMP_NUM_THREADS", "value": "1"}],
        "volumeMounts": [
            {"name": f"v{number}", "mountPath": str(target), "readOnly": source != volume}
            for number, (source, target) in enumerate(mounts)
        ],
    }
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "labelSelector": {}}
    spread["labelSelector"] = {"matchExpressions": [{"key": "job-name", "operator": "Exists"}]}
    return {
        "containers": [container],
        "volumes": [
            {"name": f"v{number}", "hostPath": {"path": str(source)}}
            for number, (source, _) in enumerate(mounts)
        ],
        "topologySpreadConstraints": [spread | {"whenUnsatisfiable": "ScheduleAnyway"}],
    }


class Kube(testbed.Cluster):
    def __init__(self, folder, nodes=2):
        super().__init__(folder, nodes, ssh=False, slurm=False)
        self.env = {
            "KUBECONFIG": str(self.dir / "etc/kubeconfig"),
            "KUBECACHEDIR": str(self.dir / "login/cache"),
        }
        self.kubectl_dir = DEV / "kubernetes/bin"

    def kubectl(self, *words, text=None, check=True):
        command = [*self.enter("login"), self.kubectl_dir / "kubectl", *map(str, words)]
        env = self.env | {"PATH": os.environ["PATH"]}
        done = subprocess.run(command, env=env, input=text, capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout

    def get(self, kinds, *words):
        return json.loads(self.kubectl("get", kinds, *words, "--output=json"))["items"]

    def await_idle(self):
        self.kubectl("create", "namespace", "team", check=False)
        ready = ["--timeout=5s", "--for=condition=Ready", *(f"node/{name}" for name in self.nodes)]

        def is_ready():
            is_met = self.kubectl("wait", *ready, check=False).count("met") == len(self.nodes)
            return is_met and len(self.get("serviceaccounts,configmaps")) >= 2

        wait_until(is_ready, "ready nodes")

    def restore(self):
        """Deletes whatever a test has made, and boots the nodes that it has lost."""
        self.kubectl("delete", "jobs,services,secrets,resourcequotas", "--all", "--wait=false")
        self.kubectl("delete", "pods", "--all", "--force", "--wait=false")
        if any(host not in self.pids for host in self.hosts):
            super().restore()
            self.await_idle()

    def _cgroups(self):
        return [unified_cgroups() / self.dir.name]

    def _write_config(self):
        super()._write_config()
        etc, login, token = self.dir / "etc", self.address("login"), secrets.token_hex()
        request = ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=test"]
        outputs = ["-keyout", etc / "key", "-out", etc / "cert"]
        name = ["-addext", f"subjectAltName=IP:{login}"]
        subprocess.run([*request, *name, *outputs], check=True, capture_output=True)
        server = {"server": f"https://{login}:6443", "certificate-authority": str(etc / "cert")}
        context = {"cluster": "test", "user": "admin", "namespace": "team"}
        kubeconfig = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
        }
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "clusterDNS": [login],
            "clusterDomain": "cluster.local",
            "protectKernelDefaults": True,
            "cgroupsPerQOS": False,
            # Without pod cgroups the kubelet crashes in a resize, which a forced deletion can set off.
            "featureGates": {"InPlacePodVerticalScaling": False},
            "enforceNodeAllocatable": [],
            "failSwapOn": False,
            "makeIPTablesUtilChains": False,
            "evictionHard": {"memory.available": "0%"},
            "imageGCHighThresholdPercent": 100,
            "volumePluginDir": "/run/flex",
        }
        files = {
            "etc/kubeconfig": json.dumps(kubeconfig),
            "etc/kubelet.json": json.dumps(kubelet),
            "etc/users": f"{token},admin,1,system:masters\n",
            "etc/resolv.conf": f"nameserver {login}\n",
            "etc/Corefile": f". {{\nkubernetes cluster.local in-addr.arpa {{\nkubeconfig {etc}/kubeconfig\n}}\n}}\n",
        }
        subnets = {node: f"10.244.{node[1:]}.0/24" for node in self.nodes}
        for host in self.hosts:
            others = [node for node in self.nodes if node != host]
            routes = [f"ip route add {subnets[node]} via {self.address(node)}" for node in others]
            own = CONTROL_PLANE if host == "login" else NODE
            files[f"{host}/rc"] = (HOST + own).format(
                programs=PROGRAMS, routes="\n".join(routes), address=self.address(host)
            )
        for node, subnet in subnets.items():
            addresses = {"type": "host-local", "subnet": subnet, "routes": [{"dst": "0.0.0.0/0"}]}
            network = {"cniVersion": "0.4.0", "name": "pods", "type": "bridge", "isGateway": True}
            files[f"{node}/cni/pods.conf"] = json.dumps(network | {"ipam": addresses})
            files[f"{node}/containerd.toml"] = CONTAINERD.format(
                image=IMAGE, plugins=CNI, networks=self.dir / node / "cni"
            )
        for name, text in files.items():
            (self.dir / name).parent.mkdir(parents=True, exist_ok=True)
            (self.dir / name).write_text(text)
        (etc / "image.tar").write_bytes(image())
