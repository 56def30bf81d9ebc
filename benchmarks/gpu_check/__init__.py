"""`make gpu-check`: does `exp` work on this GPU, and how fast? docs/gpus.md describes the parts.

The models have random weights, in the shapes of Qwen2.5-0.5B and Qwen3-4B. Each part has a process of its own, and the
check goes on past one that fails. A part also fails if its run leaves the fast paths, or on a GPU does without CUDA
graphs or flex attention. On one GPU, the ZeRO-3 parts run DeepSpeed's engine but shard nothing.

In the findings, `parts.NAME` holds:

    status, seconds      passed, failed, timed out, skipped, stopped (by a signal), running (if killed) or not run
    summary              and the part's own figures, which are kept however it then ends
    fast_sampler, fast_update, cuda_graphs, flex_attention, notes
                         the paths that its run took, and why it left any
    problems, log        what went wrong, and the end of its log
    files                unless it passed, the ends of its runs' output, logs and metrics
"""
