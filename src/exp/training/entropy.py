"""`trainer.entropy_coef`: a bonus for entropy, which may adapt to hold a target (Skywork-OR1, 2025)."""

import math
from pathlib import Path

from trl import GRPOConfig

from exp.runs.files import read_json, write_json

_FILE = "entropy_ctrl_state.json"


class EntropyBonus:
    def __init__(self, args: GRPOConfig) -> None:
        self._args, self.coef, self._last_entropy = args, args.entropy_coef, math.inf
        self.is_on = bool(args.entropy_coef or args.use_adaptive_entropy)

    @property
    def applied_coef(self) -> float:
        """The adaptive bonus is paid only while the entropy is at or below its target."""
        return 0.0 if self._args.use_adaptive_entropy and self._last_entropy > self._args.entropy_target else self.coef

    def observe(self, entropy: float) -> None:
        """The mean of an optimizer step."""
        args, self._last_entropy = self._args, entropy
        if args.use_adaptive_entropy and entropy <= args.entropy_target:
            self.coef = min(self.coef + args.entropy_coef_delta, args.entropy_coef_max)
        elif args.use_adaptive_entropy:
            self.coef = max(self.coef - args.entropy_coef_delta, args.entropy_coef_min)

    def save(self, checkpoint: Path) -> None:
        if self._args.use_adaptive_entropy and self._args.should_save:
            write_json(checkpoint / _FILE, {"entropy_coef": self.coef, "last_world_entropy": self._last_entropy})

    def load(self, checkpoint: Path) -> None:
        if self._args.use_adaptive_entropy and (saved := read_json(checkpoint / _FILE)):
            self.coef, self._last_entropy = saved["entropy_coef"], saved["last_world_entropy"]
