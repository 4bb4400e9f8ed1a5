"""The companion scheduler: an extender that binds a pod only where the kubelet will admit it."""
