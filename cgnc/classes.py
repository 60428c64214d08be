"""Label spaces, and finding classes in them by index, WordNet id, name or named set."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from cgnc.errors import InputError, did_you_mean

DATA = Path(__file__).parent / "data"
WORDNET_ID = re.compile(r"n\d{8}")

ClassName = int | str
"""An index, a WordNet id or a name."""
ClassNames = ClassName | Iterable[ClassName]


class Target(NamedTuple):
    """A class that an attack aims for."""

    index: int  # type: ignore[assignment]
    name: str
    prompt: str


def comparable(name: str) -> str:
    """The form in which names are compared: case, underscores and Unicode composition do not count."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())


@dataclass(frozen=True)
class Classes:
    """What a classifier's outputs mean, in output order."""

    names: tuple[str, ...]
    aliases: tuple[tuple[str, ...], ...] = ()
    """Per class, other names that it answers to."""

    @classmethod
    def named(cls, names: Sequence[str] | str) -> "Classes":
        """Classes from a list of names, or "imagenet". Any spelling of ImageNet's list gives ImageNet."""
        if names == "imagenet":
            return imagenet()
        if len(names) == len(imagenet()):
            meant = [imagenet().matches(name) for name in names]
            others = {index for index, own in enumerate(meant) if index not in own}
            # Another spelling may be the name of a similar class. It is not one that is missing from its own place.
            if len(others) <= 0.1 * len(names) and not any(others.intersection(meant[index]) for index in others):
                return imagenet()
        return cls(tuple(names))

    def __len__(self) -> int:
        return len(self.names)

    def __str__(self) -> str:
        if self.is_imagenet:
            return "the 1000 ImageNet classes"
        return f"{len(self)} classes ({', '.join(self.names[:4])}{', ...' if len(self) > 4 else ''})"

    @property
    def is_imagenet(self) -> bool:
        return self == imagenet()

    @cached_property
    def has_digit_names(self) -> bool:
        return any(name.isdecimal() for name in self.names)

    def to_json(self) -> Any:
        """What `named` takes."""
        return "imagenet" if self.is_imagenet else list(self.names)

    def prompt(self, index: int) -> str:
        return f"a photo of a {self.names[index].replace('_', ' ')}"

    def target(self, index: int, prompt: str | None = None) -> Target:
        return Target(index, self.names[index], prompt or self.prompt(index))

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        first: dict[str, list[int]] = defaultdict(list)
        other: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(self.names):
            first[comparable(name)].append(index)
        for index, aliases in enumerate(self.aliases):
            for alias in dict.fromkeys(map(comparable, aliases)):
                other[alias].append(index)
        return {**other, **first}

    def matches(self, name: str) -> list[int]:
        """Every class that has this name or WordNet id. "#3" is the class of index 3."""
        if name.startswith("#") and name[1:].isdecimal() and int(name[1:]) < len(self):
            return [int(name[1:])]
        return self._by_name.get(comparable(name), [])

    def find(self, target: ClassName) -> int:
        """The index of one class. An int or "#3" is an index. So is "3", unless the classes have digits for names."""
        text = target.strip() if isinstance(target, str) else f"#{target}"
        if re.fullmatch(r"#-?\d+" if self.has_digit_names else r"#?-?\d+", text):
            if not 0 <= (index := int(text.removeprefix("#"))) < len(self):
                raise InputError(f"There is no class {index}: {self} are numbered 0 to {len(self) - 1}.")
            return index
        found = self.matches(text)
        if len(found) > 1:
            candidates = " or ".join(self._describe(index) for index in found)
            raise InputError(f"The class name {text!r} is ambiguous. Give its index: {candidates}.")
        if not found:
            raise InputError(f"There is no class {text!r} among {self}.{did_you_mean(comparable(text), self._by_name)}")
        return found[0]

    def select(self, targets: ClassNames) -> tuple[int, ...]:
        """The indices of a list of classes and named sets, such as "N8" or "sea lion,507", without repeats."""
        if isinstance(targets, str):
            targets = [targets] if self.matches(targets) else [part for part in targets.split(",") if part.strip()]
        chosen: list[int] = []
        for target in [targets] if isinstance(targets, int) else targets:
            name = str(target).strip().upper()
            if name == "ALL":
                chosen += range(len(self))
            elif name in target_sets() and not self.matches(name):
                if not self.is_imagenet:
                    raise InputError(f"{name} is a set of ImageNet classes, and this model has {self}.")
                chosen += target_sets()[name]
            else:
                chosen.append(self.find(target))
        if not chosen:
            raise InputError("The list of targets is empty.")
        return tuple(dict.fromkeys(chosen))

    def _describe(self, index: int) -> str:
        return f"{index} ({self.aliases[index][-1] if self.aliases else self.names[index]})"


@cache
def imagenet() -> Classes:
    rows = [line.split("\t") for line in (DATA / "imagenet_classes.tsv").read_text("utf-8").splitlines()]
    return Classes(
        names=tuple(lemmas.split(", ")[0] for _, lemmas, _ in rows),
        aliases=tuple((wnid, lemmas, *lemmas.split(", "), gloss) for wnid, lemmas, gloss in rows),
    )


@cache
def target_sets() -> dict[str, list[int]]:
    """The paper's sets of ImageNet classes."""
    return json.loads((DATA / "target_sets.json").read_text())
