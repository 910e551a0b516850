"""The layers that are timed, and made-up data that they can learn."""

from dataclasses import dataclass

import torch
from torch import Tensor

from treeattn import Codes, TreeAttention, logic
from treeattn.train.trainer import Trainer


@dataclass(frozen=True)
class Shape:
    columns: int
    thresholds: int  # of each column; with 1, the input is bits and not codes
    trees: int
    depth: int
    outputs: int
    leaves: str
    slots: int = 4

    def layer(self, device: str) -> TreeAttention:
        sizes = {"trees": self.trees, "depth": self.depth, "slots": self.slots}
        inputs = self.columns * self.thresholds
        return TreeAttention(inputs, self.outputs, leaves=self.leaves, device=device, **sizes)

    def data(self, rows: int, inputs: str, device: str) -> tuple[Tensor | Codes, Tensor]:
        """Uniform columns, as "certain" inputs or as "beliefs", and a linear teacher's targets."""
        teacher = torch.randn(self.columns, self.outputs, generator=torch.manual_seed(0))
        codes = torch.randint(self.thresholds + 1, (rows, self.columns), dtype=torch.uint8)
        scores = (codes / self.thresholds - 0.5) @ teacher
        target = {"bits": (scores > 0).float(), "classes": scores.argmax(1), "values": scores}
        lows = torch.arange(1, self.thresholds + 1)
        if inputs == "beliefs":
            x = logic.belief(6 * (codes.unsqueeze(-1) - lows + 0.5).flatten(1))
            x = x.to(device).requires_grad_()
        elif self.thresholds == 1:
            x = codes.bool().to(device)
        else:
            ranges = torch.cartesian_prod(torch.arange(self.columns), lows, torch.tensor([255]))
            x = Codes(codes.to(device), ranges.to(device, torch.int32))
        return x, target[self.leaves].to(device)

    def trained(self, device: str, steps: int = 2000) -> TreeAttention:
        """A layer at the end of a run, whose logits are saturated."""
        layer, (x, target) = self.layer(device), self.data(256, "certain", device)
        Trainer(layer, steps).run(lambda _: layer.loss(x, target), range(steps))
        return layer


SHAPES = {
    "table8": Shape(8, 1, trees=1, depth=8, outputs=8, leaves="bits"),
    "bits256": Shape(256, 1, trees=1, depth=6, outputs=8, leaves="bits"),
    "letter": Shape(16, 15, trees=16, depth=4, outputs=26, leaves="classes"),
    "deep": Shape(16, 15, trees=16, depth=6, outputs=10, leaves="classes"),
    "mnist": Shape(784, 1, trees=56, depth=4, outputs=10, leaves="classes"),
    "shallow": Shape(32, 7, trees=100, depth=2, outputs=2, leaves="classes"),
    "regress": Shape(16, 15, trees=100, depth=3, outputs=1, leaves="values", slots=2),
}
WIDE = Shape(5000, 1, trees=16, depth=4, outputs=10, leaves="classes")
TRAINED = ("table8", "letter")
DEPTH_12 = Shape(16, 1, trees=1, depth=12, outputs=8, leaves="bits")
