"""`make gpu-check`: does `exp` work on this GPU, and how fast? docs/gpus.md describes the parts."""
