"""What happened during a fit."""

from dataclasses import dataclass, field


@dataclass
class History:
    loss: list[float] = field(default_factory=list)  # the training loss of each step
    valid_steps: list[int] = field(default_factory=list)
    valid_scores: list[float] = field(default_factory=list)  # the hard model's, at `valid_steps`
    metric: str = "accuracy"  # or "R2"
