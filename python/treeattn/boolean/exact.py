"""Learns every row of a function, in as few bytes as the search can find."""

from treeattn.boolean.bit_trees import EXACT, BitTrees
from treeattn.boolean.context import Context
from treeattn.boolean.descent import descend_tree
from treeattn.boolean.features import Features
from treeattn.boolean.report import Result
from treeattn.io.function import BooleanFunction
from treeattn.model import nbytes

_TRIAL_STEPS = 5e8
_FINAL_STEPS = 5e9


def learn_exactly(function: BooleanFunction, context: Context) -> Result:
    """No row is wrong, unless the budget is too small or the rows contradict each other."""
    features = Features.of_inputs(function.shape[0])
    descent = descend_tree(function, features, context)
    start = BitTrees.start(function, features, descent.forest.trees[0], EXACT, context.random)

    context.announce("growing")
    polished = start.polish()
    trial = context.effort * _TRIAL_STEPS
    pairs = [(grown, grown.rebuild(trial)) for grown in polished.grow_both_ways()]
    (grown, best), *others = sorted(pairs, key=lambda pair: nbytes(pair[1].forest))
    context.announce("rebuilding")
    best = best.rebuild(context.effort * _FINAL_STEPS)
    result = best.after(descent.then(polished.stage("polish"), grown.stage("grow")), "rebuild")
    if context.budget.holds(best.forest):
        return result

    context.announce("pruning to the budget")
    options = [
        context.budget.shrink(trees, trial) for trees in (best, *(pair[1] for pair in others))
    ]
    best = min(options, key=lambda trees: trees.stage("budget").rows_wrong)
    return best.after(result, "budget")
