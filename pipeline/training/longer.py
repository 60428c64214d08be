"""More --steps or --minutes for finished generators. Each larger budget is a further round, which trains the rest."""

from dataclasses import asdict, replace
from typing import Any

from cgnc.generators.generator import Generator
from cgnc.training.recipe import Budget
from pipeline.io import folders, storage
from pipeline.io.claims import claim, require_same
from pipeline.models.checked import CheckedModel, identities
from pipeline.models.generators import read_generator


def budgets_up_to(out: str, key: str, wanted: Budget) -> list[Budget]:
    """The whole budget of each round, with `wanted` last. It is alone if it follows no round of `out`.

    `key` is where the settings of `out` have the first round's.
    """
    stored = (storage.read_json(folders.hidden(out, "settings.json")) or {}).get(key)
    budgets: list[Budget] = []
    while stored and wanted not in budgets:
        budgets.append(Budget(stored.get("steps"), stored.get("seconds")))
        stored = storage.read_json(_record(out, len(budgets)))
    if wanted in budgets:
        return budgets
    return [*budgets, wanted] if budgets and wanted.beyond(budgets[-1]) else [wanted]


def claim_round(out: str, budgets: list[Budget]) -> None:
    if len(budgets) > 1:
        require_same(out, claim(_record(out, len(budgets) - 1), asdict(budgets[-1])), asdict(budgets[-1]), "budgets")


def _record(out: str, number: int) -> str:
    return folders.hidden(out, "longer", f"{number}.json")


def continued(url: str, surrogates: list[CheckedModel]) -> Generator:
    generator = read_generator(url)
    return against(generator, surrogates, generator.description.recipe | {"continues": generator.hash})


def against(generator: Generator, surrogates: list[CheckedModel], recipe: dict[str, Any]) -> Generator:
    """Note that it also trains against these, so that they never count as black-box victims."""
    own, (hashes, fingerprints) = generator.description, identities(surrogates)
    generator.description = replace(
        own,
        surrogates=own.surrogates | hashes,
        fingerprints=own.fingerprints | fingerprints,
        recipe=recipe | {"surrogate_order": list(hashes)},
    )
    return generator
