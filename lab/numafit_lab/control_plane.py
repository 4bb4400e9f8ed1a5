"""etcd, the API server, the controller manager and schedulers."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from numafit.errors import NumafitError
from numafit_lab import credentials, ports
from numafit_lab.api import CRDS, Api, Json
from numafit_lab.options import merged
from numafit_lab.process import Process

_CONTROLLERS = (
    "cronjob,daemonset,deployment,disruption,garbagecollector,job,namespace,nodelifecycle,podgc,replicaset,"
    "resourcequota,serviceaccount,statefulset,ttl-after-finished"
)


class ControlPlane:
    """Writes the files and makes the handles; starts nothing."""

    def __init__(self, folder: Path, programs: Mapping[str, Path], address: str = "127.0.0.1") -> None:
        """`address` is where nodes find the API server. It goes into the certificate."""
        folder.mkdir()
        self._address = address
        self._folder = folder
        self._programs = programs
        self._api_port, self._etcd_port = ports.claim(), ports.claim()
        url, ca_file = f"https://127.0.0.1:{self._api_port}", folder / "pki/apiserver.crt"

        tokens = {
            user: secrets.token_hex(16)
            for user in ("admin", credentials.AGENT_USER, credentials.EXTENDER_USER)
        }
        groups = {"admin": ",system:masters"}
        (folder / "tokens.csv").write_text(
            "".join(f"{token},{user},{user}{groups.get(user, '')}\n" for user, token in tokens.items())
        )
        (folder / "signing.key").write_text(credentials.signing_key())
        self.kubeconfig, self.agent_kubeconfig, self.extender_kubeconfig = (
            self._write(f"{user}.kubeconfig", credentials.kubeconfig(url, ca_file, user, token))
            for user, token in tokens.items()
        )
        self.admin_token, self.agent_token = tokens["admin"], tokens[credentials.AGENT_USER]
        self.ca_file = ca_file
        self.api = Api(url, self.admin_token, ca_file)
        self.etcd = self._etcd()
        self.apiserver = self._apiserver()
        self.controller_manager = self._controller_manager()

    def install(self) -> None:
        """Applies the CRDs and numafit's roles, and waits until the CRDs are served."""
        rbac = "/apis/rbac.authorization.k8s.io/v1"
        for user, rules in credentials.RULES.items():
            self.api.create(f"{rbac}/clusterroles", {"metadata": {"name": user}, "rules": rules})
            self.api.create(f"{rbac}/clusterrolebindings", credentials.role_binding(user))
        specs = [self.api.create(CRDS, definition)["spec"] for definition in _definitions()]
        paths = [
            f"/apis/{spec['group']}/{version['name']}/{spec['names']['plural']}"
            for spec in specs
            for version in spec["versions"]
            if version["storage"]
        ]
        self.apiserver.wait_for(lambda: all(map(self.api.get, paths)), "the CRDs to be served")

    def scheduler(self, name: str, config: Mapping[str, Any]) -> Process:
        """A kube-scheduler that answers to `schedulerName: name`, with `config` merged into its own."""
        base = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(self.kubeconfig)},
            "leaderElection": {"leaderElect": False},
            "profiles": [{"schedulerName": name}],
        }
        port = ports.claim()
        command: list[str | Path] = [
            self._programs["kube-scheduler"],
            f"--config={self._write(f'{name}.yaml', merged(base, config))}",
            "--bind-address=127.0.0.1",
            f"--secure-port={port}",
            "-v=2",
        ]
        log = self._folder / f"{name}.log"
        return Process(name, command, log, lambda: ports.healthy(port, "/readyz", tls=True))

    def _write(self, name: str, content: Json) -> Path:
        (self._folder / name).write_text(yaml.safe_dump(content))
        return self._folder / name

    def _etcd(self) -> Process:
        url = f"http://127.0.0.1:{self._etcd_port}"
        command: list[str | Path] = [
            self._programs["etcd"],
            f"--data-dir={self._folder / 'etcd'}",
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls=http://127.0.0.1:{ports.claim()}",
            "--unsafe-no-fsync",
            # A lone member still waits out one election before it serves.
            "--heartbeat-interval=40",
            "--election-timeout=200",
        ]
        return Process(
            "etcd", command, self._folder / "etcd.log", lambda: ports.healthy(self._etcd_port, "/health")
        )

    def _apiserver(self) -> Process:
        command: list[str | Path] = [
            self._programs["kube-apiserver"],
            f"--etcd-servers=http://127.0.0.1:{self._etcd_port}",
            f"--cert-dir={self._folder / 'pki'}",
            "--bind-address=127.0.0.1",
            f"--advertise-address={self._address}",
            f"--secure-port={self._api_port}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24",
            f"--token-auth-file={self._folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={self._folder / 'signing.key'}",
            f"--service-account-signing-key-file={self._folder / 'signing.key'}",
            # So that pods need no account, and nodes no controller to take their first taint away.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            # Otherwise open watches hold up a SIGTERM for a minute.
            "--shutdown-send-retry-after",
        ]

        def ready() -> object:
            return self.api.text("/readyz") and self.api.get("/api/v1/namespaces/default")

        return Process("kube-apiserver", command, self._folder / "kube-apiserver.log", ready)

    def _controller_manager(self) -> Process:
        command: list[str | Path] = [
            self._programs["kube-controller-manager"],
            f"--kubeconfig={self.kubeconfig}",
            "--leader-elect=false",
            "--secure-port=0",
            f"--controllers={_CONTROLLERS}",
        ]

        def ready() -> object:
            return self.api.get("/api/v1/namespaces/default/serviceaccounts/default")

        return Process(
            "kube-controller-manager", command, self._folder / "kube-controller-manager.log", ready
        )


def _definitions() -> list[Json]:
    package = Path(__file__).resolve().parent
    for folder in (package / "crds", package.parents[1] / "crds"):
        if files := sorted(folder.glob("*.yaml")):
            documents = (document for file in files for document in yaml.safe_load_all(file.read_text()))
            return [each for each in documents if each and each.get("kind") == "CustomResourceDefinition"]
    raise NumafitError(f"this installation of numafit has no CRDs in {package / 'crds'}; install it again")
