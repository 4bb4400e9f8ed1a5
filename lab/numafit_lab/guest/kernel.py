"""The guest's kernel, its modules, and the initramfs that gets as far as systemd."""

import lzma
import shutil
from pathlib import Path

from numafit_lab.guest import host
from numafit_lab.guest.apt import Apt

INIT = Path(__file__).with_name("files") / "init"
_EARLY_MODULES = ("virtio_blk", "crc32c_generic", "ext4", "virtio_net", "9pnet_virtio", "9p")


def install(packages: Apt, tree: Path, output: Path) -> None:
    """Puts the modules into `tree`, and `vmlinuz` and `initramfs` into `output`."""
    # Installing it would pull in an initramfs builder, and run it.
    packages.unpack(tree, packages.stands_for("linux-image-amd64"), dependencies=False)
    (kernel,) = tree.glob("boot/vmlinuz-*")
    version = kernel.name.removeprefix("vmlinuz-")
    shutil.move(kernel, output / "vmlinuz")
    host.run("chroot", tree, "depmod", version)

    early = tree / "initramfs"
    for name in ("bin", "dev", "modules", "root"):
        (early / name).mkdir(parents=True)
    shutil.copy(tree / "usr/bin/busybox", early / "bin")
    shutil.copy(INIT, early)
    (early / "init").chmod(0o755)
    plan = host.run("chroot", tree, "modprobe", "-S", version, "--show-depends", "-a", *_EARLY_MODULES)
    modules = dict.fromkeys(line.split()[1] for line in plan.splitlines() if line.startswith("insmod"))
    for position, module in enumerate(modules):
        content = lzma.decompress((tree / module.lstrip("/")).read_bytes())
        (early / f"modules/{position:02}.ko").write_bytes(content)
    host.run("chroot", tree, "sh", "-c", "cd /initramfs && find . | busybox cpio -o -H newc >/initramfs.cpio")
    shutil.move(tree / "initramfs.cpio", output / "initramfs")
    shutil.rmtree(early)
