"""Hardware readers, one per source, all under a configurable root."""
