"""The result of one check, as `tokenmill doctor` prints it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Finding:
    subject: str
    verdict: Literal["ok", "warning", "FAILED"]
    detail: str

    def __str__(self) -> str:
        return f"{self.subject:<17} {self.verdict:<8} {self.detail}"
