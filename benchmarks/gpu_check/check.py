"""What a part is given: where to work, and a place for what it finds."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Check:
    part: str
    scratch: str  # shared by all parts
    device: str
    tiny: bool

    @property
    def folder(self) -> Path:
        folder = Path(self.scratch) / self.part
        folder.mkdir(exist_ok=True)
        return folder

    @property
    def log(self) -> Path:
        return self.folder / "log"

    @property
    def findings(self) -> dict[str, Any]:
        return json.loads(self._file.read_text()) if self._file.exists() else {}

    def record(self, **findings: Any) -> None:
        """They go to disk at once, so that they outlast a crash or the time limit. NaN becomes null."""
        strict = json.loads(json.dumps(findings), parse_constant=lambda _: None)
        partial = self._file.with_suffix(".partial")
        partial.write_text(json.dumps(self.findings | strict))
        partial.replace(self._file)

    def require(self, holds: bool, problem: str) -> None:
        """Unless it holds, the part fails. It goes on all the same."""
        if not holds:
            self.record(problems=[*self.findings.get("problems", []), problem])

    @property
    def _file(self) -> Path:
        return self.folder / "findings.json"
