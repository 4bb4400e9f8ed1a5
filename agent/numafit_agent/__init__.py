"""The node agent: reads the hardware and the kubelet, serves devices and publishes the node's topology."""
