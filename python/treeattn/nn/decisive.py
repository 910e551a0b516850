"""Beliefs that are all but certain, for networks in which a tree layer feeds further layers.

Those layers would learn to read the shades of soft beliefs, which hardening takes away.
"""

from typing import Any

import torch
from torch import Tensor

from treeattn.nn.rounding import Scheduled

DOUBT = 0.02  # what is left of it lets a gradient reach the paths that a row does not take


class Deciding(Scheduled):
    """A module that gives `decided` beliefs once `anneal` has made it `decisive`.

    That is a plain flag, on which compiled code can branch, and is in the `state_dict` when set.
    """

    decisive = False

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.decisive:
            destination[prefix + "decisive"] = torch.tensor(True)

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        self.decisive = bool(state.pop(prefix + "decisive", False))
        super()._load_from_state_dict(state, prefix, *others)


def decided(logit: Tensor) -> Tensor:
    """Beliefs `[..., 2]` in the logits' signs, with the gradient of the soft probability."""
    soft = logit.sigmoid()
    true = DOUBT + (1 - 2 * DOUBT) * (logit > 0).to(soft.dtype) + (soft - soft.detach())
    return torch.stack([1 - true, true], -1).log()
