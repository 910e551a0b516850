"""One list of sample calls of the operators, and the precision contract that they are held to."""

from dataclasses import dataclass, replace

import torch
from hypothesis import strategies as st

from treeattn import functional, logic, reference
from treeattn.codes import Codes, Shortlist
from treeattn.nn import losses
from treeattn.nn.tree_attention import BALANCE

GIVEN = ("target", "weight", "progress")


@dataclass(frozen=True)
class Sample:
    input: str = "beliefs"  # or bits, codes, branches
    read: str = "logsum"  # or label, mean, attention; or the loss of classes, bits or values
    rows: int = 7
    inputs: int = 5
    trees: int = 2
    depth: int = 2
    slots: int = 3
    outputs: int = 3
    join: bool = False
    scale: float = 1.0  # of the nodes' and the beliefs' logits
    leaf_scale: float = 0.3
    seed: int = 0
    listed: int = 0  # the size of the shortlists
    coarse: bool = False

    def __str__(self):
        return "-".join(str(value) for value in vars(self).values())

    @property
    def has_loss(self):
        return self.read in ("classes", "bits", "values")

    def tensors(self, dtype=torch.float32, device="cpu"):
        """The same float32 numbers whatever the dtype. All but `GIVEN` need a gradient."""
        generator = torch.Generator().manual_seed(self.seed)

        def normal(*shape, scale=self.scale):
            return torch.randn(shape, generator=generator) * scale

        def integers(high, *shape):
            return torch.randint(high, shape, generator=generator)

        nodes = (self.trees, 2**self.depth - 1)
        t = {}
        if self.input == "branches":
            t["x"] = logic.belief(normal(self.rows, *nodes))
        else:
            t["x"] = logic.belief(normal(self.rows, self.inputs))
            t["select"] = normal(*nodes, self.slots, self.inputs)
            t["negate"], t["boundary"] = normal(2, *nodes, self.slots)
        if self.input == "bits":
            t["x"] = integers(2, self.rows, self.inputs).bool()
        if self.input == "codes":
            t["ranges"] = mixed_ranges(self.inputs)
            t["x"] = integers(20, self.rows, int(t["ranges"][:, 0].max()) + 1).byte()
        if self.read != "attention":
            t["leaves"] = normal(self.trees, 2**self.depth, self.outputs, scale=self.leaf_scale)
        if self.read in ("label", "classes"):
            t["label"] = integers(self.outputs, self.rows)
        if self.listed:
            t["shortlist"] = t["select"].argsort()[..., : self.listed].int()
            t["select"] = normal(*nodes, self.slots, self.listed)
        if self.read in ("bits", "values"):
            t["target"] = normal(self.rows, self.outputs, scale=1)
        if self.read == "bits":
            t["target"] = t["target"].clamp(0, 1).where(t["target"] > -1, torch.nan)
        if self.has_loss:
            t["weight"], t["progress"] = normal(self.rows, scale=1).abs(), torch.tensor(0.6)
        return {
            name: v.to(device, dtype, copy=True).requires_grad_(name not in GIVEN)
            if v.is_floating_point()
            else v.to(device)
            for name, v in t.items()
        }

    def native(self, t):
        x = Codes(t["x"], t["ranges"]) if self.input == "codes" else t["x"]
        if self.input == "branches":
            return (functional.traverse(x, t["leaves"], mean=self.read == "mean"),)
        nodes = (self.select(t), t["negate"], t["boundary"])
        if self.has_loss:
            given = (t.get("label", t.get("target")), t["weight"], t["progress"])
            trees = (*nodes, t["leaves"])
            return (functional.fused_loss(x, trees, *given, self.read == "values", BALANCE),)
        if self.read == "attention":
            return (functional.attention(x, *nodes),)
        options = {"label": t.get("label"), "mean": self.read == "mean", "join": self.join}
        return functional.forest(x, *nodes, t["leaves"], **options, coarse=self.coarse)

    def select(self, t):
        return Shortlist(t["select"], t["shortlist"]) if self.listed else t["select"]

    def plain(self, t):
        x = Codes(t["x"], t["ranges"]).bits() if self.input == "codes" else t["x"]
        if self.input == "branches":
            return (reference.traverse(x, t["leaves"], mean=self.read == "mean"),)
        select = self.select(t).dense(self.inputs) if self.listed else t["select"]
        attention = reference.attention(x, select, t["negate"], t["boundary"])
        if self.has_loss:
            return (self._loss(t, attention),)
        if self.read == "attention":
            return (attention,)
        out = reference.read(attention, t["leaves"], label=t.get("label"), mean=self.read == "mean")
        return out.sum(1) if self.join else out, attention.exp().sum(0) / max(self.rows, 1)

    def _loss(self, t, attention):
        def read(leaves, label=None, mean=False, join=True, variance=False):
            out = reference.read(attention, leaves, label=label, mean=mean)
            return reference.join(out, variance=variance), attention.exp().mean(0)

        c, target = losses.sharpness(self.read, self.trees, t["progress"]), t.get("target")
        costs, share = getattr(losses, self.read)(read, t["leaves"], t.get("label", target), c)
        penalty = BALANCE * (1 - t["progress"]) * losses.imbalance(share)
        return (costs * t["weight"]).mean() + penalty

    def operator(self, t):
        """The operator itself, and its arguments."""
        ops, mean = torch.ops.treeattn, self.read == "mean"
        if self.input == "branches":
            return ops.traverse.default, (t["x"], t["leaves"], mean)
        gate = (t["x"], t["select"], t["negate"], t["boundary"])
        if self.read == "attention":
            return ops.attention.default, (*gate, t.get("ranges"))
        rest = (
            t["leaves"],
            t.get("ranges"),
            t.get("label"),
            mean,
            self.join,
            False,
            t.get("shortlist"),
        )
        return ops.tree.default, (*gate, *rest)


def mixed_ranges(inputs):
    """Thresholds, categories, wider ranges and ranges out of order, column after column."""
    kinds = [
        [(low, 255) for low in (1, 2, 5, 6, 9, 17)],
        [(0, 0), (3, 3), (4, 8), (19, 19)],
        [(12, 255), (4, 255), (2, 9), (5, 6)],
    ]
    ranges = [(column, *pair) for column in range(inputs) for pair in kinds[column % 3]]
    return torch.tensor(ranges[:inputs], dtype=torch.int32)


KINDS = [
    *(
        Sample(kind, read, inputs=14 if kind == "codes" else 5, join=read == "label")
        for kind in ("beliefs", "bits", "codes")
        for read in ("logsum", "label", "mean", "attention")
    ),
    Sample("branches", "logsum"),
    Sample("branches", "mean"),
]

LISTED = [replace(k, listed=3) for k in KINDS[:12] if k.read != "attention"]

# Each form of a loss, from each kind of input in turn, and every other one through shortlists.
LOSSES = [
    Sample(kind, read, inputs=14, trees=trees, outputs=outputs, listed=at % 2 * 5)
    for at, (kind, read, trees, outputs) in enumerate(
        [
            ("beliefs", "classes", 1, 3),
            ("bits", "classes", 3, 2),
            ("codes", "classes", 3, 5),
            ("beliefs", "bits", 1, 2),
            ("bits", "bits", 3, 1),
            ("codes", "values", 3, 3),
        ]
    )
]

# On and past the edges of vectors (4, 8, 16), strips, tiles (512), groups and blocks of tables.
SHAPES = [
    {"rows": 0},
    {"rows": 1, "inputs": 1, "trees": 1, "depth": 1, "slots": 1, "outputs": 1},
    {"rows": 16, "inputs": 16, "trees": 16, "depth": 1, "slots": 2, "outputs": 16},
    {"rows": 33, "inputs": 17, "trees": 11, "depth": 3, "slots": 1, "outputs": 17, "join": True},
    {"rows": 65, "inputs": 9, "trees": 1, "depth": 6, "slots": 2, "outputs": 8},
    {"rows": 1030, "inputs": 8, "trees": 3, "depth": 2, "slots": 2, "outputs": 2},
    {"rows": 31, "inputs": 600, "trees": 1, "depth": 2, "slots": 3, "outputs": 9},
    {"rows": 9, "inputs": 3, "trees": 1, "depth": 9, "slots": 1},
    {"rows": 17, "slots": 16},
]

# Each is meant to reach one arithmetic: one half, both halves, some rows wide, all rows wide.
SCALES = [(8, 0.5), (8, 6), (40, 40), (3000, 3000)]

SAMPLES = [
    *(replace(kind, **shape) for kind in KINDS for shape in SHAPES),
    *(
        replace(
            kind, rows=40, depth=3, scale=scale, leaf_scale=1 if kind.read == "mean" else leaves
        )
        for kind in KINDS
        for scale, leaves in SCALES
    ),
]


def resized(kind, **shape):
    """A shortlist is no longer than the inputs, and a loss has a row."""
    sample = replace(kind, **shape)
    rows = max(sample.rows, int(sample.has_loss))
    return replace(sample, rows=rows, listed=min(sample.listed, sample.inputs))


def with_gradients(function, t):
    """A function's outputs, then its gradients for a fixed, random gradient of those outputs."""
    outputs = function(t)
    generator = torch.Generator().manual_seed(1)
    seeds = [(torch.rand(o.shape, generator=generator) * 2 - 1).to(o) for o in outputs]
    names = [name for name, v in t.items() if v.requires_grad]
    gradients = torch.autograd.grad(outputs, [t[name] for name in names], seeds)
    results = dict(zip(("out", "share"), outputs, strict=False))
    return results | dict(zip(names, gradients, strict=True))


def assert_within_contract(actual, exact, tolerance=1e-4):
    """Dictionaries of tensors agree to `tolerance * (1 + |exact|)`, with equal infinities."""
    actual = {name: v.detach().cpu().double() for name, v in actual.items()}
    torch.testing.assert_close(actual, exact, rtol=tolerance, atol=tolerance, check_dtype=False)


def shapes(rows, trees, slots, scales):
    """A strategy for changes to a Sample, with at most so many rows, trees and slots."""
    return st.fixed_dictionaries(
        {
            "rows": st.integers(0, rows),
            "inputs": st.integers(1, 40),
            "trees": st.integers(1, trees),
            "depth": st.integers(1, 4),
            "slots": st.integers(1, slots),
            "outputs": st.integers(1, 20),
            "join": st.booleans(),
            "scale": st.sampled_from(scales),
            "leaf_scale": st.sampled_from([0.1, 2, 10]),
            "seed": st.integers(0, 99),
        }
    )
