"""Why a pod fits or does not, and what would change that. Only `load` does I/O."""
