"""Trains a small network whose head is a tree, hardens the head, and packages the whole network.

Writes digits.pt2, and some images with the classes that Python gives them.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import treeattn

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)

body = nn.Sequential(nn.Linear(64, 16), nn.Tanh())
tree = treeattn.TreeAttention(16 * 3, 10, depth=3, trees=8, leaves="classes")
head = nn.Sequential(treeattn.Thresholds(16, 3), tree)
treeattn.fit(nn.Sequential(*body, *head), x[300:], y[300:], steps=600)

network = nn.Sequential(body, treeattn.harden(head).to_torch()).eval()
program = torch.export.export(network, (x[:8],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
torch._inductor.aoti_compile_and_package(program, package_path="digits.pt2")

classes = network(x[:300]).argmax(dim=1)
x[:300].numpy().tofile("images.bin")
classes.numpy().tofile("classes.bin")
print(f"Python: {(classes == y[:300]).float().mean():.1%} of 300 held-out digits are right")
