"""What `numafit doctor` can find, and the checks that the agent and the cluster's side share."""
