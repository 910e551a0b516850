"""The small convolutional network to beat on signals: in torch, in ONNX and as int8 C++."""

import io

import numpy as np
import torch
from torch import nn

WIDTH, TAPS, STRIDE, LAYERS = 16, 5, 2, 3
STEPS = 1500
# A map has its channels last and zeros at both ends, so that a window is one run of bytes.
INT8_CNN = """#include <stdint.h>
template <int kIn, int kOut> struct Layer {{
  int8_t weights[kOut][kIn];
  int32_t bias[kOut];
  __attribute__((always_inline)) int32_t sum(const int8_t* x, int j) const {{
    int32_t total = bias[j];
    _Pragma("GCC unroll 32") for (int i = 0; i < kIn; ++i) total += weights[j][i] * x[i];
    return total;
  }}
  __attribute__((noinline)) void slide(const int8_t* x, int step, int count, int8_t* out) const {{
    for (; count--; x += step) {{
      for (int j = 0; j < kOut; ++j) {{
        const int32_t total = sum(x, j) >> 7;
        *out++ = total < 0 ? 0 : total > 127 ? 127 : total;
      }}
    }}
  }}
}};
{layers}
extern "C" int subject(const int16_t* row) {{
  int8_t map0[({time} + 4) * {channels}] = {{}};
  for (int i = 0; i < {time} * {channels}; ++i) map0[2 * {channels} + i] = row[i] >> 8;
  {calls}
  int8_t pooled[{segments} * {width}];
  for (int i = 0; i < {segments} * {width}; ++i) {{
    const int8_t* x = map3 + (2 + i / {width} * {each}) * {width} + i % {width};
    int32_t total = 0;
    for (int t = 0; t < {each}; ++t) total += x[t * {width}];
    pooled[i] = total / {each};
  }}
  int32_t best = 0, highest = INT32_MIN;
  for (int j = 0; j < {classes}; ++j) {{
    const int32_t sum = layer3.sum(pooled, j);
    if (sum > highest) highest = sum, best = j;
  }}
  return best;
}}
"""


def train(X: np.ndarray, y: np.ndarray, segments: int, jitter: float, seed: int) -> nn.Sequential:
    """It reads `[rows, channels, time]`. `jitter` varies each channel's gain and offset."""
    torch.manual_seed(seed)
    x, target = torch.tensor(X).float().transpose(1, 2), torch.tensor(y).long()
    deviation, mean = torch.std_mean(x, (0, 2), keepdim=True)
    standard = nn.BatchNorm1d(x.shape[1], affine=False)
    standard.running_mean, standard.running_var = mean.flatten(), deviation.flatten() ** 2
    x, body = (x - mean) / deviation, nn.Sequential()
    for channels in (x.shape[1], *[WIDTH] * (LAYERS - 1)):
        body.append(nn.Conv1d(channels, WIDTH, TAPS, STRIDE, TAPS // 2))
        body.extend([nn.BatchNorm1d(WIDTH), nn.ReLU()])
    body.extend([nn.AdaptiveAvgPool1d(segments), nn.Flatten()])
    body.append(nn.Linear(WIDTH * segments, int(y.max()) + 1))
    optimizer = torch.optim.AdamW(body.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, STEPS, pct_start=0.05)
    for batch in torch.randint(len(x), (STEPS, 64)):
        gain, offset = jitter * torch.randn(2, len(batch), x.shape[1], 1)
        loss = nn.functional.cross_entropy(body(x[batch] * (1 + gain) + offset), target[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return nn.Sequential(standard, *body).eval()


def to_onnx(network: nn.Module, x: torch.Tensor) -> bytes:
    graph, names = io.BytesIO(), {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
    torch.onnx.export(network, (x[:2],), graph, dynamo=False, **names)
    return graph.getvalue()


def int8_source(network: nn.Sequential, time: int) -> str:
    """Only its costs are measured: rounding its weights is taken to cost no accuracy."""
    parts = [part for part in network if isinstance(part, nn.Conv1d | nn.Linear)]
    layers, calls, length = [], [], time
    for at, part in enumerate(parts):
        weights = part.weight.detach().movedim(1, -1).flatten(1)
        numbers = (weights * 127 / weights.abs().max()).round().int().flatten().tolist()
        kind = f"Layer<{weights.shape[1]}, {len(weights)}>"
        layers.append(f"extern const {kind} layer{at} = {{{{{str(numbers)[1:-1]}}}, {{1}}}};")
        if isinstance(part, nn.Conv1d):
            length, step, to = -(-length // STRIDE), STRIDE * part.in_channels, f"map{at + 1}"
            calls.append(f"int8_t {to}[{(length + 4) * WIDTH}] = {{}};")
            calls.append(f"layer{at}.slide(map{at}, {step}, {length}, {to} + {2 * WIDTH});")
    segments = parts[-1].in_features // WIDTH
    return INT8_CNN.format(
        layers="\n".join(layers),
        calls="\n".join(calls),
        time=time,
        channels=parts[0].in_channels,
        width=WIDTH,
        segments=segments,
        each=length // segments,
        classes=parts[-1].out_features,
    )
