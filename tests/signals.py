"""Made-up recordings, and windows of them."""

import numpy as np


def recording(kinds, length=400, seed=0):
    """For each of `kinds`, a stretch of two channels with a tone whose pitch tells the kind."""
    rng, time = np.random.default_rng(seed), np.arange(length)
    tones = np.concatenate([np.sin((0.3 + 0.9 * kind) * time + rng.random() * 6) for kind in kinds])
    samples = np.stack([400 * tones, 0 * tones + 1000], 1) + rng.normal(0, 90, (len(tones), 2))
    return samples.astype(np.int16), np.repeat(kinds, length)


def windows(count=150, length=32, seed=0, classes=3):
    y = np.arange(count) % classes
    return recording(y, length, seed)[0].reshape(count, length, 2), y
