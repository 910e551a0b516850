"""Learns every row of a function, in as few bytes as the search can find."""

from treeattn.boolean.descent import descend_tree
from treeattn.boolean.draft import EXACT, Draft
from treeattn.boolean.features import Features
from treeattn.boolean.job import Job
from treeattn.boolean.report import Result
from treeattn.data.function import BooleanFunction
from treeattn.model import nbytes

_TRIAL_STEPS = 5e8
_FINAL_STEPS = 5e9


def learn_exactly(function: BooleanFunction, job: Job) -> Result:
    """No row is wrong, unless the budget is too small or the rows contradict each other."""
    features = Features.of_inputs(function.shape[0])
    descent = descend_tree(function, features, job)
    start = Draft.start(function, features, descent.forest.trees[0], EXACT, job.random)

    job.announce("growing")
    polished = start.polish()
    trial = job.effort * _TRIAL_STEPS
    pairs = [(grown, grown.rebuild(trial)) for grown in polished.grow_both_ways()]
    (grown, best), *others = sorted(pairs, key=lambda pair: nbytes(pair[1].forest))
    job.announce("rebuilding")
    best = best.rebuild(job.effort * _FINAL_STEPS)
    result = best.after(descent.then(polished.stage("polish"), grown.stage("grow")), "rebuild")
    if job.budget.holds(best.forest):
        return result

    job.announce("pruning to the budget")
    drafts = [job.budget.shrink(draft, trial) for draft in (best, *(pair[1] for pair in others))]
    best = min(drafts, key=lambda draft: draft.stage("budget").rows_wrong)
    return best.after(result, "budget")
