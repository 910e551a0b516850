"""A hardened model as a torch module, which is what `Model.to_torch` returns."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from treeattn import ops
from treeattn.model.forest import Task
from treeattn.model.schema import Schema
from treeattn.model.stages import Network


class HardModule(nn.Module):
    """Takes what the hardened module took, and gives real scores [..., outputs].

    That is real activations [..., X], or beliefs [..., X, 2]; bool [..., X] suits both. A
    signal or an image keeps its own shape. The scores
    are a regression's values, or else a logit for each bit or class. They have no gradient.
    """

    model: Tensor
    calibration: Tensor
    offsets: Tensor | None

    def __init__(self, data: bytes, network: Network, schema: Schema) -> None:
        super().__init__()
        self.in_features, self.out_features = network.shape.size, len(network.unit)
        self.beliefs, self.row_shape = schema.beliefs, schema.shape
        self.votes = network.votes
        self.shared_score = network.task is Task.CLASSES and self.out_features == 1
        self.register_buffer("model", torch.from_numpy(np.frombuffer(data, "u1").copy()))
        # Kept as the bits of float64 numbers, so that `.half()` and `.float()` do not round them.
        calibration = np.stack([network.origin, network.unit.astype(np.float64)])
        self.register_buffer("calibration", torch.from_numpy(calibration.view(np.int64)))
        offsets = np.array([column.offset for column in schema.columns], np.float64)
        shifts = torch.from_numpy(offsets.view(np.int64)) if offsets.any() else None
        self.register_buffer("offsets", shifts)
        self.missing = schema.reading.missing_numbers

    def forward(self, x: Tensor) -> Tensor:
        origin, unit = self.calibration.view(torch.float64)
        values = (origin + unit * self.scores(x)).to(torch.promote_types(x.dtype, torch.float32))
        values = values.log() if self.votes else values
        # Two classes share one score, of which argmax and softmax would silently make nonsense.
        return nn.functional.pad(values, (1, 0)) if self.shared_score else values

    def scores(self, x: Tensor) -> Tensor:
        """The int32 scores [..., outputs], which are those of `Model.scores`."""
        beliefs = self.beliefs and x.dtype != torch.bool
        if self.row_shape == (-1,):
            x = x.flatten(1)
        elif self.row_shape and x.shape[-len(self.row_shape) :] == self.row_shape:
            x = x.flatten(-len(self.row_shape))
        expected = [self.in_features, 2] if beliefs else [self.in_features]
        if list(x.shape[-len(expected) :]) != expected or x.is_complex():
            kind = "beliefs" if beliefs else "real or bool"
            raise ValueError(
                f"x must be {kind} of shape [..., {', '.join(map(str, expected))}], "
                f"but is {x.dtype} of shape {list(x.shape)}"
            )
        columns = x[..., 1] > x[..., 0] if beliefs else x.detach()
        for mark in self.missing:
            columns = torch.where(columns == mark, torch.nan, columns.double())
        if self.offsets is not None:
            columns = columns.double() - self.offsets.view(torch.float64)
        predict = ops.native.predict.default
        if columns.dim() == 2:
            return ops.call(predict, columns, self.model, self.out_features)
        scores = ops.call(
            predict, columns.unsqueeze(0).flatten(0, -2), self.model, self.out_features
        )
        return scores.reshape(*columns.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bytes={len(self.model)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "HardModule":
        """The bytes stay on the CPU, where the operator checks them without waiting for a GPU."""
        model = self.model
        super()._apply(fn, recurse)
        self.model = model
        return self
