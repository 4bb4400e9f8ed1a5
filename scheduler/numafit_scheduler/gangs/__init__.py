"""Gangs: groups of pods that are placed whole or not at all, and the preemption that makes room."""
