"""The checks of a cluster, from its API objects."""
