import random

import pytest

from tests.synthetic import NAMES, write_dataset


@pytest.fixture(scope="session")
def known(tmp_path_factory):
    """A dataset of drawn transfers, in which each source has its own difficulty, and those rows."""
    draw, rows = random.Random(0), []
    for source in range(60):
        label, ease = draw.choice([None, 0, 1, 2, 3]), draw.random()
        for victim in ("white", "black", "labels only"):
            clean = draw.choice([label or 0, 1, 3])
            for generator in ("base", "mft"):
                for target in {1, 2} - {label}:
                    hit = draw.random() < ease + 0.2 * (generator == "mft")
                    rank = None if victim == "labels only" else 1 if hit else draw.randint(2, 9)
                    rows.append(
                        {
                            "sample_id": f"{source}-{generator}-{target}",
                            "source_id": str(source),
                            "label": label,
                            "target": target,
                        }
                        | {"generator": generator, "surrogate": "white", "eps": 16, "victim": victim, "defence": "none"}
                        | {
                            "is_surrogate": victim == "white",
                            "clean_pred": clean,
                            "adv_pred": target if hit else draw.choice([0, 3]),
                        }
                        | {"target_prob": None, "target_rank": rank, "success": hit}
                    )
    folder = tmp_path_factory.mktemp("known") / "a"
    write_dataset(folder, NAMES, rows)
    return folder, rows
