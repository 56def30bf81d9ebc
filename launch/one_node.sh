#!/usr/bin/env bash
# Train on this node's eight A100s. exp starts torchrun itself.
# Further overrides pass through: launch/one_node.sh scale=full dataset=file dataset.path=prompts.jsonl
set -euo pipefail

exec python -m exp.run model=qwen3_4b hardware=8xa100 'trainer.max_completion_length=${by_scale:256,1024}' "$@"
