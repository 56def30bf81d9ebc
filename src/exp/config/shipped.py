"""The config groups that come with `exp`."""

import re
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout has it at the top.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


@cache
def shipped_targets() -> frozenset[str]:
    texts = (file.read_text(encoding="utf-8") for file in CONF_DIR.rglob("*.yaml"))
    return frozenset(target for text in texts for target in re.findall(r"^ *_target_: ([\w.]+)", text, re.MULTILINE))
