"""Each library's model as treelite's, with the names and meanings that treelite leaves out."""

import copy
import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import treelite
from sklearn import ensemble
from sklearn.tree import BaseDecisionTree
from sklearn.utils.validation import check_is_fitted

_ZERO_IS_MISSING = 1  # bits 2 and 3 of LightGBM's decision_type
_SKLEARN = (
    *(ensemble.RandomForestClassifier, ensemble.RandomForestRegressor),
    *(ensemble.ExtraTreesClassifier, ensemble.ExtraTreesRegressor),
    *(ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor),
    *(ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor),
)


@dataclass(frozen=True)
class Source:
    parsed: treelite.Model
    objective: str
    names: Sequence[str] | None
    categories: dict[int, list] = field(
        default_factory=dict
    )  # by column, in the order of the codes
    labels: Any = None
    reads_float64: bool = False
    columns: np.ndarray | None = None  # the column of each of the trees' features
    n_trees: int | None = None  # that count, after early stopping
    factor: float | None = None  # of the scores, which some releases of treelite leave out


def refusal(what: str) -> ValueError:
    return ValueError(f"cannot convert {what}")


def read_source(fitted: Any, sample: Any) -> Source:
    libraries = {kind.__module__.partition(".")[0] for kind in type(fitted).__mro__}
    if isinstance(fitted, str | Path):
        return _file(Path(fitted), sample)
    if hasattr(fitted, "fit") and hasattr(fitted, "get_params"):
        check_is_fitted(fitted)
    if "lightgbm" in libraries and hasattr(
        booster := getattr(fitted, "booster_", fitted), "dump_model"
    ):
        source = _lightgbm(booster.model_to_string(), sample)
    elif "xgboost" in libraries and hasattr(fitted, "save_model"):
        if not np.isnan(missing := getattr(fitted, "missing", np.nan)):
            raise refusal(f"a model with missing={missing}; fit it with NaN for missing values")
        wrapped = hasattr(fitted, "get_booster")
        source = _xgboost(
            (fitted.get_booster() if wrapped else fitted).save_raw("json"), sample, wrapped
        )
    elif isinstance(fitted, (*_SKLEARN, BaseDecisionTree)):
        source = _sklearn(fitted)
    else:
        raise refusal(
            f"a {type(fitted).__name__}: it takes a model of LightGBM or XGBoost, or a "
            "scikit-learn decision tree, random forest, extra trees or gradient boosting"
            + "; pass the trees inside it"
            * any(hasattr(fitted, a) for a in ("steps", "best_estimator_"))
        )
    return replace(source, labels=getattr(fitted, "classes_", None))


def _file(path: Path, sample: Any) -> Source:
    content = path.read_bytes()
    if content.startswith(b"tree"):
        return _lightgbm(content.decode().replace("\r\n", "\n"), sample)
    if re.match(rb'\s*\{\s*"learner"', content):
        return _xgboost(content, sample, b'"scikit_learn"' in content)
    if content.startswith(b"{") and b"learner" in content[:32]:
        import xgboost  # which alone reads all of its binary format

        content = bytes(xgboost.Booster(model_file=bytearray(content)).save_raw("json"))
        return _xgboost(content, sample, b'"scikit_learn"' in content)
    raise refusal(f"{path}: it is not what LightGBM's or XGBoost's save_model writes")


def _lightgbm(text: str, sample: Any) -> Source:
    def lines(start: str) -> list[str]:
        return re.findall(rf"(?m)^{re.escape(start)}(.*)", text)

    if "end of trees" not in text:
        raise refusal("a LightGBM model that ends early")
    if "1" in lines("is_linear="):
        raise refusal("a model with linear_tree")
    if any(
        int(n) >> 2 == _ZERO_IS_MISSING for line in lines("decision_type=") for n in line.split()
    ):
        raise refusal("a model with zero_as_missing")
    if not (objective := lines("objective=")) or objective[0].startswith("custom"):
        raise refusal("a model with a custom objective")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.txt")).write_text(text, "utf-8")
        parsed = treelite.frontend.load_lightgbm_model(path)
    names, infos = (lines(start)[0].split(" ") for start in ("feature_names=", "feature_infos="))
    lists = json.loads("".join(lines("pandas_categorical:")) or "null") or []
    declared = [int(n) for n in re.findall(r"\d+", "".join(lines("[categorical_feature: ")))]
    guesses = (declared, [at for at, info in enumerate(infos) if info[0] != "[" and info != "none"])
    places = next((guess for guess in guesses if len(guess) == len(lists)), None)
    if isinstance(sample, pd.DataFrame) and len(sample.columns) == len(names):
        typed = [at for at, dtype in enumerate(sample.dtypes) if dtype == "category"]
        places = typed if len(typed) == len(lists) else places
    if lists and places is None:
        raise refusal(
            "this model without a sample, since it does not say which columns its lists of "
            "categories belong to; pass a DataFrame with the types of the training rows"
        )
    plain = names == [f"Column_{at}" for at in range(len(names))]
    categories = dict(zip(places or (), lists, strict=False))
    return Source(parsed, objective[0], None if plain else names, categories, reads_float64=True)


def _xgboost(content: bytes | bytearray, sample: Any, stops_early: bool) -> Source:
    document = json.loads(content)
    learner = document["learner"]
    booster = learner["gradient_booster"]
    if booster["name"] == "gblinear":
        raise refusal("a gblinear model, which has no trees")
    model, categories = booster.get("gbtree", booster)["model"], {}
    if isinstance(sample, pd.DataFrame):  # before 3.1, only the codes were kept
        typed = enumerate(sample.dtypes)
        categories = {at: dtype.categories.tolist() for at, dtype in typed if dtype == "category"}
    for at, coding in enumerate(model.pop("cats", {}).get("enc", [])):
        values, offsets = coding["values"], coding.get("offsets")
        if offsets is None:
            categories[at] = values
        elif values and min(values) >= 0:
            categories[at] = [bytes(values[a:b]).decode() for a, b in pairwise(offsets)]
        elif values and len(categories.get(at, ())) != len(offsets) - 1:
            raise refusal(
                "this model without a sample, since XGBoost stores categories that are not ASCII "
                "cut short; pass a DataFrame with the types of the training rows"
            )
    best = learner["attributes"].get("best_iteration") if stops_early else None
    return Source(
        treelite.frontend.from_xgboost_json(json.dumps(document)),
        learner["objective"]["name"],
        learner.get("feature_names") or None,
        categories,
        n_trees=None if best is None else model["iteration_indptr"][int(best) + 1],
    )


def _sklearn(fitted: Any) -> Source:
    names, loss = getattr(fitted, "feature_names_in_", None), getattr(fitted, "loss", "")
    shown = copy.copy(fitted)
    extra: dict[str, Any] = {}
    if isinstance(fitted, BaseDecisionTree):  # as a forest of one
        shown = _SKLEARN[not hasattr(fitted, "classes_")](1)
        vars(shown).update(vars(fitted), estimators_=[fitted])
    if getattr(fitted, "n_outputs_", 1) > 1 and hasattr(fitted, "classes_"):
        raise refusal("a classifier of several targets")
    if not isinstance(getattr(fitted, "init", None), str | None):
        raise refusal("a model with an init estimator")
    if hasattr(fitted, "_predictors"):
        extra["reads_float64"] = True
    if (coder := getattr(fitted, "_preprocessor", None)) is not None:
        # Its trees read codes, and have those columns first. treelite would take only numbers.
        shown._preprocessor, order = None, np.argsort(~fitted.is_categorical_, kind="stable")
        lists = (
            [c for c in each.tolist() if not pd.isna(c)]
            for each in coder.transformers_[0][1].categories_
        )
        extra |= {"columns": order, "categories": dict(zip(order.tolist(), lists, strict=False))}
    parsed = treelite.sklearn.import_model(shown)
    return Source(parsed, str(loss), names, factor=2 if loss == "exponential" else None, **extra)
