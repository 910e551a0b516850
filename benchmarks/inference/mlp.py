"""Networks with one hidden layer, of a given accuracy, and their ONNX form."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch.nn.functional import linear

from inference.cases import TOLERANCE, Case, Table

HIDDEN = (4, 8, 16, 24, 32, 48, 64, 96, 128, 256)
STEPS, ROUND_FROM = 6000, 0.3


@dataclass
class Network:
    layers: list[np.ndarray]  # two weights and biases, with the inputs' scaling folded in
    points: float

    @property
    def hidden(self) -> int:
        return len(self.layers[1])


def inputs(table: Table, rows: np.ndarray) -> np.ndarray:
    """The rows with their categories one-hot, which is not counted in the network's time."""
    sizes = table.x_train.max(axis=0)
    hot = [rows[:, [c]] == np.arange(sizes[c] + 1) for c in table.categorical]
    return np.hstack([np.delete(rows, table.categorical, axis=1), *hot], dtype=np.float32)


def smallest(case: Case) -> Network:
    """The narrowest network of equal accuracy, or else the best."""
    networks: list[Network] = []
    for hidden in HIDDEN:
        networks.append(case.table.cached(f"mlp-{hidden}", partial(train, case.table, hidden)))
        if networks[-1].points >= case.points - TOLERANCE:
            break
    [(_, at)] = case.needed([[network.points for network in networks]])
    return networks[at]


def _rounded(weights: torch.Tensor, bits: int | None) -> torch.Tensor:
    """Each unit has a step of its own, and the gradient passes straight through."""
    if bits is None:
        return weights
    step = weights.detach().abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1) + 1e-30
    return weights + ((weights / step).round() * step - weights).detach()


def train(table: Table, hidden: int, decay: float = 0.03, bits: int | None = None) -> Network:
    torch.manual_seed(0)
    x, y = torch.tensor(inputs(table, table.x_train)), torch.tensor(table.y_train)
    pixels = x.shape[1] > 500
    mean, deviation = x.mean(0), x.std().expand(x.shape[1]) if pixels else x.std(0)
    deviation = deviation.maximum(0.2 * (x % 1 == 0).all(0) + 1e-12)  # rare flags stay small
    x = (x - mean) / deviation
    center, spread = (table.y_train.mean(), table.y_train.std()) if table.regression else (0, 1)
    first, second = (
        torch.nn.Linear(x.shape[1], hidden),
        torch.nn.Linear(hidden, table.n_classes or 1),
    )
    parameters = [*first.parameters(), *second.parameters()]
    optimizer = torch.optim.AdamW(parameters, weight_decay=decay, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005 if pixels else 0.04, STEPS)
    for step, batch in enumerate(torch.randint(len(x), (STEPS, 128 if pixels else 256))):
        w1, w2 = (
            _rounded(layer.weight, bits if step >= ROUND_FROM * STEPS else None)
            for layer in (first, second)
        )
        output = linear(linear(x[batch], w1, first.bias).relu(), w2, second.bias)
        if table.regression:
            loss = torch.nn.functional.mse_loss(
                output[:, 0], ((y[batch] - center) / spread).float()
            )
        else:
            loss = torch.nn.functional.cross_entropy(output, y[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    weights = _rounded(first.weight, bits) / deviation
    tensors = (
        weights.T,
        first.bias - weights @ mean,
        _rounded(second.weight, bits).T * spread,
        second.bias * spread + center,
    )
    w1, b1, w2, b2 = layers = [tensor.detach().numpy().copy() for tensor in tensors]
    raw = np.maximum(inputs(table, table.x_test) @ w1 + b1, 0) @ w2 + b2
    return Network(layers, table.points(table.decide(raw)))


def to_onnx(network: Network, regression: bool) -> bytes:
    nodes = [
        helper.make_node("Gemm", ["rows", "w1", "b1"], ["sums"]),
        helper.make_node("Relu", ["sums"], ["hidden"]),
        helper.make_node("Gemm", ["hidden", "w2", "b2"], ["raw"]),
    ]
    output = helper.make_tensor_value_info("raw", onnx.TensorProto.FLOAT, None)
    if not regression:
        nodes.append(helper.make_node("ArgMax", ["raw"], ["class"], axis=1))
        output = helper.make_tensor_value_info("class", onnx.TensorProto.INT64, None)
    rows = helper.make_tensor_value_info(
        "rows", onnx.TensorProto.FLOAT, [None, len(network.layers[0])]
    )
    constants = map(numpy_helper.from_array, network.layers, ("w1", "b1", "w2", "b2"))
    graph = helper.make_graph(nodes, "mlp", [rows], [output], list(constants))
    versions = {"opset_imports": [helper.make_opsetid("", 17)], "ir_version": 8}
    return helper.make_model(graph, **versions).SerializeToString()


def onnx_session(graph: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
