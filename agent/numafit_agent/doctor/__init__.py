"""The checks of one node, and of one container, from the inside."""
