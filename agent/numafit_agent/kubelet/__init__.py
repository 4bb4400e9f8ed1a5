"""Readers of the kubelet's state: PodResources, checkpoints and configuration."""
