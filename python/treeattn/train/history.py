"""What happened during a fit."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass
class History:
    loss: list[float] = field(default_factory=list, repr=False)  # the training loss of each step
    valid_steps: list[int] = field(default_factory=list)
    valid_scores: list[float] = field(default_factory=list)  # the hard model's, at `valid_steps`
    metric: str = "accuracy"  # or "R2", or "loss", where lower is better
    best_step: int | None = None  # the last of `valid_steps` with the best score
    polished_score: float | None = None  # of that state once polished, if that is no worse

    def unbeaten(self, score: float) -> bool:
        sign = -1 if self.metric == "loss" else 1
        beaten = any(sign * other > sign * score for other in self.valid_scores)
        return not (beaten or math.isnan(score))

    def validated(self, step: int, score: float) -> bool:
        """Records a score, and says whether it is as good as any before it."""
        best = self.unbeaten(score)
        self.valid_steps.append(step)
        self.valid_scores.append(score)
        if best:
            self.best_step = step
        return best

    def plot(self) -> "Figure":
        """Draws the loss and, where there was validation, the hard model's score below it."""
        import matplotlib.pyplot as plt

        panels = 2 if self.valid_scores else 1
        size = (7, 0.8 + 2.2 * panels)
        figure = plt.figure(figsize=size, layout="constrained")
        axes = figure.subplots(panels, sharex=True, squeeze=False)[:, 0]
        axes[0].plot(range(1, len(self.loss) + 1), self.loss, linewidth=0.8)
        axes[0].set_ylabel("training loss")
        if self.valid_scores:
            axes[1].plot(self.valid_steps, self.valid_scores, "o-", color="C1", markersize=3)
            axes[1].set_ylabel(f"validation {self.metric}, hardened")
        axes[-1].set_xlabel("step")
        for panel in axes:
            panel.grid(alpha=0.3)
        return figure
