"""What docs/maths.md promises, against the original implementation and against brute force."""

import itertools
import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from samples import assert_within_contract
from treeattn import TreeAttention, anneal, logic
from treeattn.nn import losses

PARAMETERS = {"address": "select", "negate": "negate", "boundary": "boundary", "leaf": "leaves"}


def random_layer(inputs, outputs, seed=0, **options):
    generator = torch.Generator().manual_seed(seed)
    layer = TreeAttention(inputs, outputs, dtype=torch.float64, **options).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.normal_(std=1.5, generator=generator)
    return layer


def all_rows(inputs):
    return torch.tensor(list(itertools.product((False, True), repeat=inputs)))


def chance(logit, truth):
    return 1 / (1 + math.exp(-logit if truth else logit))


def hard_nodes(layer, tree, node, rows):
    """Every hard node that can be drawn: its probability, and whether each row goes right."""
    select = layer.selection()[tree, node].softmax(-1).tolist()
    negate, boundary = layer.negate[tree, node].tolist(), layer.boundary[tree, node].tolist()
    choices = list(itertools.product(range(layer.in_features), (False, True), (False, True)))
    for slots in itertools.product(choices, repeat=layer.slots):
        probability = math.prod(
            select[k][i] * chance(negate[k], n) * chance(boundary[k], b)
            for k, (i, n, b) in enumerate(slots)
        )
        right = [[row[i] ^ n for i, n, _ in slots] >= [b for *_, b in slots] for row in rows]
        yield probability, right


def hard_trees(layer, tree, x):
    """Every hard tree that can be drawn: the probabilities [H], and each row's leaf [H, B]."""
    nodes = 2**layer.depth - 1
    each_node = [list(hard_nodes(layer, tree, node, x.tolist())) for node in range(nodes)]
    probabilities, reached = [], []
    for drawn in itertools.product(*each_node):
        at = [0] * len(x)
        for _ in range(layer.depth):
            at = [2 * node + 1 + drawn[node][1][row] for row, node in enumerate(at)]
        probabilities.append(math.prod(probability for probability, _ in drawn))
        reached.append([node - nodes for node in at])
    return torch.tensor(probabilities, dtype=torch.float64), torch.tensor(reached)


def hard_forests(layer, x):
    """For two trees: each pair's probability [H], and its sum of leaves [H, B, V]."""
    (p, first), (q, second) = hard_trees(layer, 0, x), hard_trees(layer, 1, x)
    sums = layer.leaves[0][first].unsqueeze(1) + layer.leaves[1][second]
    return p.outer(q).flatten(), sums.flatten(0, 1)


def average(probabilities, values):
    return torch.tensordot(probabilities, values, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_original_implementation_gives_the_same(shared, dtype):
    def exact(values):
        return torch.tensor(values, dtype=torch.float64)

    for case in json.loads((shared / "vectors/tree.json").read_text()):
        logits = {name: exact(values).to(dtype) for name, values in case["logits"].items()}
        x, (nodes, slots) = logits["x"].requires_grad_(), logits["negate"].shape
        shape = {"depth": nodes.bit_length(), "slots": slots, "select": "address", "dtype": dtype}
        layer = TreeAttention(x.shape[1], logits["leaf"].shape[1], **shape)
        state = {ours: logits[theirs].unsqueeze(0) for theirs, ours in PARAMETERS.items()}
        layer.load_state_dict(layer.state_dict() | state)
        output = layer(logic.belief(x))
        loss = -output.gather(-1, exact(case["target"]).long().unsqueeze(-1)).mean()
        loss.backward()
        actual = {theirs: getattr(layer, ours).grad[0] for theirs, ours in PARAMETERS.items()}
        expected = case["grad"] | {"output": case["output"], "loss": case["loss"]}
        assert_within_contract(
            actual | {"x": x.grad, "output": output, "loss": loss},
            {name: exact(values) for name, values in expected.items()},
            1e-4 if dtype == torch.float32 else 1e-8,
        )


@pytest.mark.parametrize("leaves", ["bits", "classes", "values"])
@pytest.mark.parametrize(
    ("inputs", "depth", "slots", "select"),
    [(3, 2, 1, "softmax"), (3, 1, 3, "softmax"), (3, 1, 2, "address")],
)
def test_the_output_is_the_average_of_all_hard_trees(inputs, depth, slots, select, leaves):
    layer = random_layer(inputs, 3, depth=depth, slots=slots, select=select, leaves=leaves)
    x = all_rows(inputs)
    probabilities, reached = hard_trees(layer, 0, x)
    logits = layer.leaves[0]
    said = {"bits": logic.belief(logits).exp(), "classes": logits.softmax(-1), "values": logits}
    out = layer(x) if leaves == "values" else layer(x).exp()
    torch.testing.assert_close(out, average(probabilities, said[leaves][reached]))
    torch.testing.assert_close(layer(logic.from_bits(x, torch.float64)), layer(x))


@pytest.mark.parametrize("leaves", ["bits", "classes"])
def test_several_trees_multiply_their_outputs(leaves):
    layer, x = random_layer(3, 4, depth=2, trees=3, leaves=leaves), all_rows(3)
    single, total = random_layer(3, 4, depth=2, leaves=leaves), 0
    for tree in range(3):
        for own, parameter in zip(single.parameters(), layer.parameters(), strict=True):
            own.copy_(parameter[tree])
        total = total + single(x)
    torch.testing.assert_close(layer(x), total.log_softmax(-1))


@given(seed=st.integers(0, 999), name=st.sampled_from(list(PARAMETERS.values())), data=st.data())
def test_one_logit_moves_the_output_along_a_line_and_the_loss_has_one_valley(seed, name, data):
    select = data.draw(st.sampled_from(["softmax", "address"]))
    layer, x = random_layer(4, 2, seed, depth=3, slots=2, select=select), all_rows(4)
    target = torch.randint(2, (16, 2, 1), generator=torch.Generator().manual_seed(seed))
    logits = getattr(layer, name).view(-1)
    index, outputs = data.draw(st.integers(0, len(logits) - 1)), []
    for value in torch.linspace(-12, 12, 25):
        logits[index] = value
        outputs.append(layer(x).gather(-1, target).flatten())
    outputs = torch.stack(outputs)

    moves = outputs.exp().diff(dim=0)
    direction = moves.sum(0) / moves.sum(0).norm()
    distances = moves @ direction
    assert (distances > -1e-12).all()
    torch.testing.assert_close(moves, distances.outer(direction), rtol=0, atol=1e-12)

    slopes = -outputs.mean(1).diff()
    rising = (slopes > 1e-12).cumsum(0) > 0
    assert not (rising & (slopes < -1e-12)).any()


def test_the_loss_of_one_tree_goes_from_its_likelihood_towards_a_drawn_trees():
    layer, x = random_layer(2, 3, depth=2, slots=1, leaves="classes"), all_rows(2)
    target = torch.tensor([0, 1, 2, 1])
    probabilities, reached = hard_trees(layer, 0, x)
    drawn = -layer.leaves[0].log_softmax(-1)[reached, target]
    penalty = 0.1 * losses.imbalance(layer.attention(x).exp().mean(0))
    torch.testing.assert_close(layer.loss(x, target), cross_entropy(layer(x), target) + penalty)
    anneal(layer, 1)
    expected = -average(probabilities, (-0.05 * drawn).exp()).log().mean() / 0.05
    torch.testing.assert_close(layer.loss(x, target), expected)
    assert expected.item() == pytest.approx(average(probabilities, drawn).mean().item(), rel=0.05)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_final_loss_of_classes_bounds_that_of_drawn_trees(classes):
    layer, x = random_layer(2, classes, depth=1, trees=2, slots=2, leaves="classes"), all_rows(2)
    target = torch.arange(4) % classes
    anneal(layer, 1)
    probabilities, sums = hard_forests(layer, x)
    margins = sums - sums[:, range(4), target].unsqueeze(-1)
    expected = (average(probabilities, (1.02 * margins).exp()).log() / 1.02).logsumexp(-1).mean()
    torch.testing.assert_close(layer.loss(x, target), expected)
    assert expected >= average(probabilities, margins.logsumexp(-1)).mean()


@pytest.mark.parametrize("trees", [1, 3])
def test_a_bit_is_two_classes_and_a_missing_one_costs_nothing(trees):
    bits, x = random_layer(3, 2, depth=2, trees=trees), all_rows(3)
    classes = random_layer(3, 2, depth=2, trees=trees, leaves="classes")
    classes.leaves.copy_(bits.leaves * torch.tensor([0, 1]))
    anneal(bits, 1)
    anneal(classes, 1)
    labels = torch.arange(8) % 3 == 0
    target = torch.stack([torch.full((8,), torch.nan), labels.float()], -1)
    torch.testing.assert_close(2 * bits.loss(x, target), classes.loss(x, labels))


def test_the_final_loss_of_values_is_that_of_drawn_trees():
    layer, x = random_layer(2, 2, depth=1, trees=2, slots=2, leaves="values"), all_rows(2)
    target = torch.arange(8.0, dtype=torch.float64).view(4, 2)
    anneal(layer, 1)
    probabilities, sums = hard_forests(layer, x)
    expected = average(probabilities, (sums - target).square()).mean()
    torch.testing.assert_close(layer.loss(x, target), expected)


def test_the_noise_of_values_has_the_variance_of_drawn_trees():
    layer, x = random_layer(2, 1, depth=1, trees=2, slots=2, leaves="values"), all_rows(2)
    probabilities, sums = hard_forests(layer, x)
    variance = average(probabilities, (sums - average(probabilities, sums)).square())
    anneal(layer, 0.5)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        drawn = layer(x.expand(20000, -1, -1))
    torch.testing.assert_close(drawn.var(0), 0.25 * variance, rtol=0.05, atol=0)


@pytest.mark.parametrize("trees", [1, 2])
@pytest.mark.parametrize(
    ("leaves", "outputs"), [("bits", 2), ("classes", 2), ("classes", 3), ("values", 2)]
)
def test_the_gradient_of_each_loss_is_that_of_its_value(leaves, outputs, trees):
    layer, x = random_layer(3, outputs, depth=2, trees=trees, slots=1, leaves=leaves), all_rows(3)
    target = torch.arange(8) % outputs if leaves == "classes" else x[:, :2].double()
    anneal(layer.requires_grad_(), 0.4)
    weight = torch.linspace(0, 2, 8, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda *_: layer.loss(x, target, weight), [*layer.parameters()])
