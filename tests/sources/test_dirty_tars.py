"""WebDataset with bad members, damaged shards, known sizes and very many shards."""

import gzip
import json
import pickle
from itertools import islice

import pytest

import dataloader as dl
from dataloader.datasets import WebDataset, from_generator
from dataloader.sources.files import ranged
from dataloader.sources.records.tars import Archive
from tests.plan.stream.helpers import batches, column, loading
from tests.sources.test_records import tar_of
from tests.support import Numbers


def shard(numbers, bad=()):
    about = {
        n: json.dumps({"n": n} | {"odd": True} if n % 2 else {"n": n}).encode() for n in numbers
    }
    members = ((f"{n}.json", b"{" if n in bad else data) for n, data in about.items())
    return tar_of(
        each
        for n, member in zip(numbers, members, strict=True)
        for each in ((f"{n}.cls", b"%d" % n), member)
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bad_member_is_a_bad_sample_and_missing_keys_are_null(tmp_path, workers, caplog):
    (tmp_path / "a.tar").write_bytes(shard(range(8), bad=[5]))
    data = WebDataset(tmp_path, decode=True)
    with pytest.raises(dl.DataError, match=r"a\.tar, sample '5': cannot decode '5\.json'"):
        batches(data, 4, workers=workers)
    first, second = batches(data.map_batches(dict).skip_errors(), 4, workers=workers)
    assert first["json"]["odd"] == [None, True, None, True]
    assert (second["cls"].tolist(), second.pad) == ([4, 6, 7, 4], 1)
    caplog.clear()
    kept = batches(data.filter(bool).skip_errors(), 4, workers=workers)
    assert sorted(column(kept, "cls")) == [0, 1, 2, 3, 4, 6, 7]
    assert caplog.text.count("'5.json'") == 1


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "verbs", [lambda d: d, lambda d: d.filter(bool)], ids=["plain", "filtered"]
)
def test_damaged_shards_end_at_the_damage(tmp_path, workers, verbs, caplog):
    (tmp_path / "a.tar").write_bytes(shard(range(50)))
    (tmp_path / "b.tar").write_bytes(shard(range(100, 150))[: 2048 * 21 + 700])
    (tmp_path / "c.tar").write_bytes(b"<html>" * 200)
    data = verbs(WebDataset(tmp_path, decode=True))
    found = batches(data.skip_errors(max_shards=2), 8, workers=workers)
    assert sorted(column(found, "cls")) == [*range(50), *range(100, 121)]
    assert caplog.text.count("skipped the rest of a shard") == 2
    with pytest.raises(dl.DataError, match=r"2 shards are damaged.*max_shards=1"):
        batches(data.skip_errors(max_shards=1), 8, workers=workers)
    with pytest.raises(dl.DataError, match=r"cannot read '.*[bc]\.tar'.*max_shards="):
        batches(data.skip_errors(), 8, workers=workers)


def test_a_network_failure_is_no_damage():
    def failing():
        yield from range(5)
        raise ConnectionError("away")

    with pytest.raises(dl.DataError, match="away"):
        batches(from_generator(failing).skip_errors(max_shards=9), 8)


def test_too_many_dropped_samples_are_an_error():
    data = Numbers(5000).map(lambda sample: {"label": 1 // int(sample["label"] % 50)}).filter(bool)
    assert len(column(batches(data.skip_errors(0.03), 100))) == 4900
    with pytest.raises(
        dl.DataError, match=r"11 samples have failed in parallel sequence \d.*0.01\) allows of 1000"
    ):
        batches(data.skip_errors(0.01), 100)
    with pytest.raises(dl.DataError, match="failed on sample 0") as caught:
        batches(data, 100)
    assert caught.value.index == 0


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_tar_resumes_at_any_sample_and_a_plain_one_at_its_byte(tmp_path, pack, monkeypatch):
    long = [(f"{'x' * 200}{n}.cls", b"%d" % n) for n in range(6)]  # these have headers of two parts
    (tmp_path / "a.tar").write_bytes(pack(tar_of(long)))
    data, starts, original = WebDataset(tmp_path, decode=True), [], ranged.Local._range
    monkeypatch.setattr(WebDataset, "_corrections", ())  # which looks at the first shard's ends
    with loading(data, repeat=True) as loader:
        states = [loader.state_dict() for _ in islice(loader, 6)]
    monkeypatch.setattr(ranged.Local, "_range", lambda *a: starts.append(a[1]) or original(*a))
    for step, state in enumerate(states, start=1):
        starts.clear()
        assert column(batches(data, 1, 1, state=state, repeat=True), "cls") == [step % 6]
        assert pack is not bytes or step in (1, 6) or min(starts) == 2048 * (step - 1)


def test_sizes_give_a_length(tmp_path):
    paths = [tmp_path / "a.tar", tmp_path / "b.tar"]
    for path in paths:
        path.write_bytes(shard(range(6)))
    (listing := tmp_path / "sizes.json").write_text(
        '{"a.tar": 6, "b.tar": 6, "c.tar": 1}', "utf-8-sig"
    )
    for sizes in 6, [6, 6], dict.fromkeys(paths, 6), listing:
        with loading(WebDataset(paths, sizes=sizes), 4, shuffle=True) as loader:
            assert len(loader) == len(list(loader)) == 3
    with pytest.raises(dl.ConfigError, match=r"no entry.*b\.tar"):
        WebDataset(paths, sizes={"a.tar": 6})
    with pytest.raises(dl.DataError, match="more than the 5"):
        batches(WebDataset(paths, sizes=5), 4)


def test_a_shards_copy_of_the_dataset_does_not_rebuild_its_paths(tmp_path):
    (path := tmp_path / "a.tar").write_bytes(shard([1]))
    assert len(pickle.dumps(WebDataset([path] * 9000), 5, buffer_callback=lambda _: None)) < 1000


def test_many_urls_are_not_looked_up_one_by_one():
    system = pytest.importorskip("fsspec").filesystem("memory")
    system.pipe({"/many/00000.tar": b"", "/many/99999.tar": b""})
    assert WebDataset("memory:///many/{00000..99999}.tar").shards == 100_000


def test_each_source_of_a_mix_may_have_its_own_limit_of_shards(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.tar").write_bytes(shard(range(9))[: 2048 * 5 + 700])
    tars = {name: WebDataset(tmp_path / f"{name}.tar") for name in "ab"}
    apart = {name: each.skip_errors(max_shards=1) for name, each in tars.items()}
    assert batches(dl.datasets.mix(apart, [1, 1]).interleave(lanes=1), 8, 5)
    with pytest.raises(dl.DataError, match="2 shards are damaged"):
        batches(dl.datasets.mix(tars, [1, 1]).skip_errors(max_shards=1), 8, 5)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.mostly_slow
def test_a_rank_reads_few_other_shards_of_known_size_or_says_so(
    tmp_path, pack, monkeypatch, caplog
):
    sizes = [4] * 599 + [1]
    for number, size in enumerate(sizes):
        members = ((f"{n}.cls", b"%d" % n) for n in range(4 * number, 4 * number + size))
        (tmp_path / f"{number:03}.tar").write_bytes(pack(tar_of(members)))
    data = WebDataset(tmp_path, decode=True, sizes=sizes).interleave(lanes=4, window=4)
    opened, found, original = set(), [], Archive.samples
    monkeypatch.setattr(Archive, "samples", lambda *a: opened.add(a[0].file.path) or original(*a))
    for rank in range(4):
        opened.clear()
        found += column(batches(data, 2, shuffle=True, rank=rank, world_size=4), "cls")
        assert pack is not bytes or len(opened) <= 150 + 3 * 16
    assert sorted(found) == list(range(sum(sizes)))
    assert ("every rank may stop to read all of it" in caplog.text) == (pack is not bytes)
