from collections import Counter
from itertools import count, islice

from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from pipeline.sources import stream
from pipeline.sources.discover import discover
from tests.support import encoded, tar_bytes, write, write_shards


def shards_of(folder, counts, extra=None):
    """Each photo has a shade of its own."""
    shades = count()
    for shard, size in enumerate(counts):
        members = {f"{n}.png": encoded(Image.new("L", (16, 16), next(shades))) for n in range(size)}
        write(folder / f"{shard:02d}.tar", tar_bytes(members | (extra or {})))
    return stream.survey(discover(folder, None).shards, 16, seed=0)


def shades(survey, batch, rows, step, steps):
    return [
        images[:, 0, 0, 0].tolist() for images in islice(stream.Photos(survey).batches(batch, rows, step, 2), steps)
    ]


@given(st.lists(st.integers(0, 12), min_size=1, max_size=12).filter(sum), st.integers(1, 20), st.data())
@settings(max_examples=25)
def test_a_batch_ignores_workers_and_resuming_and_every_photo_but_the_held_out_has_its_turn(
    tmp_path_factory, counts, batch, data
):
    survey, steps = shards_of(tmp_path_factory.mktemp("in"), counts), 12 * sum(counts) // batch + 4
    whole, held_out = shades(survey, batch, slice(batch), 0, steps), {one[0, 0, 0] for one in survey.held_out.values()}
    assert sorted({shade for row in whole for shade in row} ^ held_out) == list(range(sum(counts)))
    first, step = data.draw(st.integers(0, batch - 1)), data.draw(st.integers(0, steps - 1))
    rows = slice(first, data.draw(st.integers(first + 1, batch)))
    assert shades(survey, batch, rows, step, steps - step) == [row[rows] for row in whole[step:]]


def test_a_small_shard_counts_for_no_more_than_its_photos_and_another_stands_in_for_a_bad_one(tmp_path):
    survey = shards_of(tmp_path, [60, 60, 3], {"bad.png": b"x"})
    seen = Counter(shade for row in shades(survey, 4, slice(4), 0, 300) for shade in row)
    assert len(seen) == 123 - len(survey.held_out) and max(seen.values()) <= 3 * min(seen.values())


def test_each_rank_downloads_only_its_share(bucket, proxy):
    shards = discover(write_shards(bucket, shards=16, each=8), None).shards
    survey, total = stream.survey(shards, 16, seed=0), sum(shard.size for shard in shards)
    for rank in range(4):
        proxy.bytes_sent = 0
        shades(survey, 8, slice(2 * rank, 2 * rank + 2), 0, 50)
        assert 0.2 * total < proxy.bytes_sent < 0.4 * total
