"""RL post-training of language models. Start at `exp.run`; docs/architecture.md is the map."""

from exp.compat.imports import install

install()
