"""Device plugins: pools of GPUs and RDMA devices, and the server that offers them to the kubelet."""
