"""The C that takes a signal one sample at a time."""

from treeattn.model.export.c.code import block, loop
from treeattn.model.export.c.outputs import Function

_STATE = """\
// Samples from one answer to the next. Define it, in every file, for another pace.
#ifndef {NAME}_HOP
#define {NAME}_HOP {hop}
#endif

typedef {kind} {name}_sample;  // one channel of one sample

// The latest samples of one signal. It starts as zeros, or with {name}_reset.
typedef struct {{
  {name}_sample window[{NAME}_N_COLUMNS];
  int32_t count;  // of the next window's samples; below zero while some are skipped
}} {name}_state;"""


def state(name: str, hop: int, kind: str) -> str:
    return _STATE.format(name=name, NAME=name.upper(), kind=kind, hop=hop)


def functions(name: str, kind: str) -> list[Function]:
    samples, channels, hop = (f"{name.upper()}_{n}" for n in ("N_SAMPLES", "N_CHANNELS", "HOP"))
    move = f"state->window[i] = state->window[i + (int32_t)({hop}) * {channels}];"
    slide = [f"state->count -= {hop};", loop("i", f"state->count * {channels}", [move])]
    take = loop("c", channels, [f"state->window[state->count * {channels} + c] = sample[c];"])
    body = [
        block(f"if (state->count == {samples})", slide),
        block("if (state->count >= 0)", [take]),
        f"if (++state->count < {samples}) return 0;",
        "@scores(state->window, scores);",
        "return 1;",
    ]
    return [
        Function(
            "Forgets the samples so far.", "void @reset(@state* state)", ["state->count = 0;"]
        ),
        Function(
            "Takes a value for each channel. At a window's end, writes scores and returns 1.",
            f"int @push(@state* state, const {kind}* sample, int32_t* scores)",
            body,
        ),
    ]
