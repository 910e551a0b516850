"""Fits a 2 KiB model to scikit-learn's digits, and writes model.h and ten rows to try it on."""

import numpy as np
from sklearn.datasets import load_digits

import treeattn

X, y = load_digits(return_X_y=True)
model = treeattn.TreeAttentionClassifier(max_bytes=2048, random_state=0).fit(X[10:], y[10:]).model_
model.export("model.h")
X[:10].astype(np.float32).tofile("rows.bin")
print(f"{model.nbytes} bytes. Python predicts {model.predict(X[:10]).tolist()}")
