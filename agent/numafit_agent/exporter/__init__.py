"""The exporter: reads the kubelet, works out the node's state, and keeps its NRT equal to it."""
