"""A thin list, watch and write client for the Kubernetes API."""
