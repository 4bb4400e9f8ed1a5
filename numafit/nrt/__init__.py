"""NodeResourceTopology objects, and the codec between them and `NodeState`. The format is in docs/nrt.md."""
