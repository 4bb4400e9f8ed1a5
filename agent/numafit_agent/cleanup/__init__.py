"""Removes what numafit has made, once it is uninstalled."""
