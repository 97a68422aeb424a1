from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from perfkit.analysis.findings.wording import faster


@dataclass(kw_only=True)
class Finding:
    cause: str
    #: The culprits; empty when all ranks suffer alike.
    ranks: list[int]
    where: str | None = None
    lost_s: float | None = None
    speedup: float | None = None
    #: What was seen. The line and the gain are added to it, and then the sentence in `aside`.
    message: str
    advice: str
    aside: str = ""

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self)
        message = self.message[0].upper() + self.message[1:]
        if self.where and self.where not in message:
            is_line = ":" in self.where.partition(" (")[0]
            message += f", {'at' if is_line else 'in'} {self.where}"
        sentences = [f"{message}."]
        if self.speedup and round(self.speedup, 2) > 1:
            sentences.append(f"Fixing it makes the run {faster(self.speedup)}.")
        elif self.speedup:
            sentences.append("Fixing it alone gains nothing.")
        if aside := fields.pop("aside"):
            sentences.append(aside)
        return {**fields, "message": " ".join(sentences)}
