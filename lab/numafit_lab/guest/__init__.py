"""A Kubernetes node with a real kernel: a Debian guest in QEMU, with SR-IOV NICs and Soft-RoCE."""
