"""Counts a prediction's instructions, flash and RAM on a Cortex-M3, beside emlearn and an MLP."""

from functools import partial

from inference import firmware, in_c, mlp
from inference.cases import Case, cases, parse_arguments, summary
from record import record
from treeattn import get_include

DEPTHS = (8, 12, 16, None)
WIDE_DEPTHS = (16, None)  # shallower forests are far behind on images
BUILT = (4, 8)  # trees that are compiled; 100 deep ones would not fit the board's flash

OPENED = """static const uint8_t bytes[] = {{{data}}};
const uint8_t* volatile untrusted = bytes;
static treeattn::Model loaded;
if (!loaded.data && loaded.open(untrusted, sizeof bytes) != treeattn::Status::ok) return -1;
int32_t scores[{outputs}], scratch[{scratch}];
loaded.score(row, scores, scratch);
return static_cast<int>(loaded.best_class(scores));"""


def opened(case: Case, forests_only: bool) -> dict:
    """The run-time loader, which checks the bytes once, before the first row."""
    forest, data = case.model.forest, ",".join(map(str, case.model.to_bytes()))
    scratch = 1 + (len(forest.projection.bias) if forest.projection else 0)
    body = OPENED.format(data=data, outputs=len(forest.bias), scratch=scratch)
    start = "#define TREEATTN_FORESTS_ONLY\n" * forests_only + "#include <treeattn/model.h>\n"
    source = start + firmware.SUBJECT.format(value="float", body=body)
    return firmware.measure_source(source, case.rows, optimize=f"-Os -I{get_include()}")


def against_emlearn(case: Case) -> dict:
    """A forest's trees are drawn alike, so its cost is a straight line in their number."""
    table, entries = case.table, []
    depths = WIDE_DEPTHS if table.x_train.shape[1] > 100 else DEPTHS
    forests = [table.cached(f"forest-{d}", partial(in_c.random_forest, table, d)) for d in depths]
    for index, at in case.needed([curve for _, curve in forests]):
        forest, curve = forests[index]
        low, high = (firmware.measure_source(*in_c.emlearn_forest(table, forest, n)) for n in BUILT)
        share = (at + 1 - BUILT[0]) / (BUILT[1] - BUILT[0])
        costs = {k: round(low[k] + share * (high[k] - low[k])) for k in ("instructions", "flash")}
        entries.append({"depth": depths[index], "trees": at + 1, "points": curve[at]} | costs)
    return min(entries, key=lambda entry: entry["instructions"])


def against_mlp(case: Case) -> dict:
    network = mlp.smallest(case)
    measured = firmware.measure_source(*in_c.int8_mlp(case.table, network))
    return {"hidden": network.hidden, "points": network.points} | measured


def main() -> None:
    options = parse_arguments(__doc__).parse_args()
    models = []
    for case in cases(options):
        measured = {
            "default": firmware.measure_export(case.model, case.rows),
            "unrolled": firmware.measure_export(case.model, case.rows, unroll=True),
            "opened": opened(case, forests_only=False),
            "opened_forests_only": opened(case, forests_only=True),
            "emlearn": against_emlearn(case),
            "int8_mlp": against_mlp(case),
        }
        models.append(case.describe() | measured)
        print(models[-1], flush=True)
    ratios = {
        form: summary([m["emlearn"]["instructions"] / m[form]["instructions"] for m in models])
        for form in ("default", "unrolled")
    }
    print(ratios)
    record(options.out, {"ratios": ratios, "models": models})


if __name__ == "__main__":
    main()
