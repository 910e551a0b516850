"""What a fit of a Boolean function returns."""

from dataclasses import dataclass, replace

from treeattn.io.function import BooleanFunction
from treeattn.model import Forest, Model
from treeattn.text import count
from treeattn.train.history import History


@dataclass(frozen=True)
class Stage:
    """The hard model after one step, judged on the rows that the step learned from."""

    name: str
    accuracy: float  # of the bits that matter
    rows_wrong: int
    nodes: int
    literals: int

    @classmethod
    def of(cls, name: str, forest: Forest, function: BooleanFunction) -> "Stage":
        model = Model(forest)
        predicted = model.predict(function.inputs)
        literals = sum(int((tree.condition >= 0).sum()) for tree in model.forest.trees)
        accuracy, wrong = function.accuracy(predicted), function.rows_wrong(predicted)
        return cls(name, accuracy, wrong, model.n_nodes, literals)


@dataclass(frozen=True)
class Result:
    """A forest, and how it came about."""

    forest: Forest
    method: str
    stages: tuple[Stage, ...]  # the first is gradient descent, and the last is `forest`
    history: History

    def then(self, *stages: Stage) -> "Result":
        return replace(self, stages=(*self.stages, *stages))

    def score(self, function: BooleanFunction) -> float:
        return function.accuracy(Model(self.forest).predict(function.inputs))


@dataclass(frozen=True)
class FunctionFit:
    model: Model
    method: str  # the kind of model that was chosen, in words
    rows: int
    valid_score: float | None  # the share of the validation rows' bits that are right
    validation: str | None  # which rows those were, in words
    stages: tuple[Stage, ...]  # the first is gradient descent, and the last is `model`
    history: History  # of the gradient descent

    @property
    def rows_wrong(self) -> int:
        return self.stages[-1].rows_wrong

    def summary(self) -> str:
        first, last = self.stages[0], self.stages[-1]
        size = f"{count(last.nodes, 'node')} and {count(last.literals, 'literal')}"
        lines = [
            f"Model: {self.method}, with {size}.",
            f"Gradient descent alone had {_percent(first.accuracy)} of its training bits right.",
            f"Rows wrong: {self.rows_wrong:,} of {self.rows:,}.",
        ]
        if self.valid_score is not None:
            lines.append(f"Validation accuracy: {_percent(self.valid_score)} on {self.validation}.")
        return "\n".join(lines)


def _percent(share: float) -> str:
    """Says 100% only when nothing is wrong."""
    return "100%" if share == 1 else f"{min(share, 0.9999):.2%}"
