"""Shortlists: once its slots begin to make up their minds, a layer weighs only a few inputs.

`select` stays the definition. An input that is left off a shortlist gets a logit too low to count,
and the kernels pass over it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from treeattn.codes import Shortlist
from treeattn.nn.rounding import Scheduled

SIZES = ((0.06, 16), (0.14, 8), (0.3, 4), (0.6, 2))  # from this progress on, so many inputs
REVIEWS = 50  # in a run
MIN_LOGITS = 100_000  # a smaller layer would save little time, and has no slot to spare
_DECIDED = 0.3  # the mean weight of a slot's likeliest input, which no untrained layer has
_OUT_OF_SIGHT = 20.0  # below the highest logit; a million such inputs weigh 0.002


class Narrowing(Scheduled):
    in_features: int
    select: nn.Parameter
    select_kind: str

    shortlist: Tensor | None = None  # int32 [T, N, K, S]; in the `state_dict` while there is one
    narrows = True  # whether it may have any
    _review = 0

    @property
    def compact(self) -> bool:
        """Whether a trainer has put the shortlists' logits in the place of `select`."""
        return self.shortlist is not None and self.select.shape[-1] < self.in_features

    def listed(self) -> Shortlist | None:
        """Evaluation reads `select` whole, as does a call with other parameters."""
        if self.shortlist is None:
            return None
        if self.compact:
            return Shortlist(self.select, self.shortlist)
        if not (self.training and isinstance(self.select, nn.Parameter)):
            return None
        return Shortlist(self.select.gather(-1, self.shortlist), self.shortlist)

    def is_due(self, progress: float) -> bool:
        """Whether `review` would change the size of the shortlists."""
        return _review_at(progress) != self._review and self._size(progress) != self._held()

    @torch.no_grad()
    def review(self, progress: float) -> None:
        """Now and then draws the shortlists anew, since a weight decay lifts the other logits."""
        if (review := _review_at(progress)) == self._review:
            return
        if not self.compact:
            size = self._size(progress)
            self.widen()
            if size:
                logits, inputs = self.select.topk(size, sorted=False)
                inputs, order = inputs.sort()
                self.shortlist = inputs.int()
                self.write(logits.gather(-1, order))
        self._review = review

    def widen(self) -> None:
        self.shortlist = None

    @torch.no_grad()
    def write(self, logits: Tensor) -> None:
        """Sets all of `select` from the logits of the shortlists. Minus infinity stays."""
        assert self.shortlist is not None
        lowest, highest = logits.aminmax(dim=-1, keepdim=True)
        floor = torch.minimum(lowest - 1, highest - _OUT_OF_SIGHT)
        self.select.copy_(self.select.where(self.select.isneginf(), floor))
        self.select.scatter_(-1, self.shortlist, logits)

    def _held(self) -> int:
        return 0 if self.shortlist is None else self.shortlist.shape[-1]

    @torch.no_grad()
    def _size(self, progress: float) -> int:
        """0 is no shortlist."""
        select, sizes = self.select, [size for start, size in SIZES if start <= progress < 1]
        if not sizes or self.in_features < 2 * sizes[-1] or self.select_kind != "softmax":
            return 0
        if type(select) is not nn.Parameter or not select.requires_grad or select.is_meta:
            return 0
        if not self.narrows or select.shape[:-1].numel() * self.in_features < MIN_LOGITS:
            return 0
        if self.shortlist is None and not select.softmax(-1).amax(-1).mean() >= _DECIDED:
            return 0
        return sizes[-1]

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        if self.shortlist is not None:
            self.shortlist = None if self.select.is_meta else self.shortlist.to(self.select.device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.shortlist is not None:
            destination[prefix + "shortlist"] = self.shortlist

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        saved, progress = state.pop(prefix + "shortlist", None), state.get(prefix + "progress")
        super()._load_from_state_dict(state, prefix, *others)
        self.shortlist = None if saved is None else saved.to(self.select.device, torch.int32)
        self._review = 0 if progress is None or progress.is_meta else _review_at(progress.item())


def _review_at(progress: float) -> int:
    """The margin makes it the same for a progress that was stored in float32."""
    return int(progress * REVIEWS + 1e-5)
