"""Speed and memory, against stock TRL. docs/performance.md has the method and the figures."""
