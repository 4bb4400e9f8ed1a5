"""The `numafit` command. Each part is imported only by the command that needs it."""
