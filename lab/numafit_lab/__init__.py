"""Real Kubernetes programs on made-up machines, for the demo, tests and benchmarks."""
