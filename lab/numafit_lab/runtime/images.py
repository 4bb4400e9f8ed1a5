"""The CRI's image service: every image is present, so nothing is ever pulled."""

import time
from hashlib import sha256

from grpc import ServicerContext

from numafit_proto import cri_pb2 as cri
from numafit_proto.cri_pb2_grpc import ImageServiceServicer


def _image_id(spec: cri.ImageSpec) -> str:
    return f"sha256:{sha256(spec.image.encode()).hexdigest()}"


class ImageService(ImageServiceServicer):
    def ImageStatus(
        self, request: cri.ImageStatusRequest, context: ServicerContext
    ) -> cri.ImageStatusResponse:
        return cri.ImageStatusResponse(image=cri.Image(id=_image_id(request.image), size=1))

    def PullImage(self, request: cri.PullImageRequest, context: ServicerContext) -> cri.PullImageResponse:
        """The kubelet asks even so when an image has no tag, or the tag `latest`."""
        return cri.PullImageResponse(image_ref=_image_id(request.image))

    def ListImages(self, request: cri.ListImagesRequest, context: ServicerContext) -> cri.ListImagesResponse:
        return cri.ListImagesResponse()

    def ImageFsInfo(
        self, request: cri.ImageFsInfoRequest, context: ServicerContext
    ) -> cri.ImageFsInfoResponse:
        usage = cri.FilesystemUsage(
            timestamp=time.time_ns(),
            fs_id=cri.FilesystemIdentifier(mountpoint="/var/lib/kubelet"),
            used_bytes=cri.UInt64Value(value=1),
            inodes_used=cri.UInt64Value(value=1),
        )
        return cri.ImageFsInfoResponse(image_filesystems=[usage], container_filesystems=[usage])
