"""From a fitted LightGBM, XGBoost or scikit-learn model to a `Model`. treelite parses the trees."""
