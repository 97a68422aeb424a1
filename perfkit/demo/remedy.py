"""Reading a finding's advice as a change that the demo can make to its own input pipeline."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Remedy:
    num_workers: int = 0
    preprocess: bool = False

    def __str__(self) -> str:
        if self.preprocess:
            return "the text tokenized once, ahead of training"
        return f"num_workers={self.num_workers}"


def remedy_for(finding: dict[str, Any]) -> Remedy | None:
    if finding["cause"] != "data":
        return None
    if workers := re.search(r"`num_workers=(\d+)`", finding["advice"]):
        return Remedy(num_workers=int(workers[1]))
    if re.search("preprocess|make a sample cheaper", finding["advice"]):
        return Remedy(preprocess=True)
    return None
