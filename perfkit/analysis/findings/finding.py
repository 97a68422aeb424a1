from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(kw_only=True)
class Finding:
    cause: str
    #: The culprits; empty when all ranks suffer alike.
    ranks: list[int]
    where: str | None = None
    lost_s: float | None = None
    speedup: float | None = None
    #: What was seen. The line and the gain are added to it.
    message: str
    advice: str

    def as_json(self) -> dict[str, Any]:
        message = self.message[0].upper() + self.message[1:]
        if self.where and self.where not in message:
            message += f", {'at' if self.where.partition(' ')[0].count(':') else 'in'} {self.where}"
        message += "."
        if self.speedup:
            digits = 1 if self.speedup >= 1.5 else 2
            message += f" Fixing it makes the run about {self.speedup:.{digits}f}x faster."
        return {**asdict(self), "message": message}
