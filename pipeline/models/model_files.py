"""Write the model file of a checked model that has been given new weights."""

import json

from pipeline.models.checked import CheckedModel


def model_file(model: CheckedModel, name: str, weights: str) -> str:
    """TOML. `weights` is relative to the file."""
    own = model.record
    values = {"model": model.spec.model, "name": name, "weights": weights, "classes": model.classes.to_json()}
    values |= {"size": own.size, "mean": own.mean, "std": own.std, "interpolation": own.interpolation}
    # JSON's strings, numbers and lists are TOML's too.
    return "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in values.items() if value)
