"""A stand-in container runtime. It runs nothing, and records what each container would have been given."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from numafit_lab.runtime.images import ImageService
from numafit_lab.runtime.service import RuntimeService
from numafit_proto import cri_pb2_grpc


class Runtime:
    """Served from threads of this process, so that it outlives any number of kubelets."""

    def __init__(
        self, folder: Path, root: Path, init_containers: Callable[[str, str], frozenset[str]]
    ) -> None:
        self.endpoint = f"unix://{folder / 'cri.sock'}"
        self.journal = folder / "containers.jsonl"
        self.journal.touch()
        self.service = RuntimeService(root, self.journal, init_containers)
        self._server = grpc.server(ThreadPoolExecutor(8, thread_name_prefix="cri"))
        cri_pb2_grpc.add_RuntimeServiceServicer_to_server(self.service, self._server)
        cri_pb2_grpc.add_ImageServiceServicer_to_server(ImageService(), self._server)

    def start(self) -> None:
        self._server.add_insecure_port(self.endpoint)
        self._server.start()

    def stop(self) -> None:
        self._server.stop(grace=None).wait()
