"""The numafit library: values and decisions, all pure. `numafit.kube` above them talks to the API server."""
