"""Tars whose members are out of order, and good ones that look as if they were."""

import gzip
import io
import random
import tarfile

import pytest

import dataloader as dl
from dataloader.datasets import WebDataset
from dataloader.sources.files.file import File
from dataloader.sources.files.remote.objects import Object
from dataloader.sources.records import tar_order
from dataloader.sources.records.tars import Archive
from tests.sources.test_records import tar_of

COUNT = 150
GROUPED = [f"{n}.{kind}" for n in range(COUNT) for kind in ("jpg", "cls")]
IMAGES, LABELS = GROUPED[::2], GROUPED[1::2]
BAD = {
    "labels last": IMAGES + LABELS,
    "directory order": random.Random(0).sample(GROUPED, len(GROUPED)),
    "neighbours swapped": [*GROUPED[:200], "100.jpg", "101.jpg", "100.cls", *GROUPED[203:]],
    "an early straggler": [*GROUPED[:5], *GROUPED[6:12], GROUPED[5], *GROUPED[12:]],
}
BAD_LATE = {
    "a late straggler": [*GROUPED[:101], *GROUPED[102:], GROUPED[101]],
    "captions appended": GROUPED + [f"{n}.txt" for n in range(COUNT)],
    "captions, then metadata": [*GROUPED, "0.txt", "README", "__meta__/a.cls"],
    "captions in the middle": [*GROUPED[:200], "0.txt", *GROUPED[200:]],
}
GOOD = {
    "grouped": GROUPED,
    "images alone": IMAGES,
    "optional labels": [name for at, name in enumerate(GROUPED) if at % 6 != 1],
    "one late label": [*GROUPED[:199:2], *GROUPED[199:201], *IMAGES[101:]],
    "a rare member at the end": [*GROUPED, f"{COUNT - 1}.txt"],
    "keys that come again": GROUPED[:4] * 2 + IMAGES,
    "two kinds": [f"{n}.{'png' if n % 3 else 'jpg'}" for n in range(COUNT)],
    "statistics last": [*GROUPED, "stats.json"],
    "statistics first": ["stats.json", *GROUPED],
}


@pytest.fixture(params=["local", "local gzip", "remote", "remote gzip", "large remote"])
def stored(request, tmp_path, monkeypatch):
    """Stores a tar of those members, and gives its path. It notes the ranges that are fetched."""
    system = pytest.importorskip("fsspec").filesystem("memory")
    if "large" in request.param:
        monkeypatch.setattr(tar_order, "MOST_BYTES", 20_000)

    def store(names):
        content = tar_of((name, name.encode()) for name in names)
        content = gzip.compress(content) if "gzip" in request.param else content
        store.size = len(content)
        if "local" in request.param:
            (path := tmp_path / "shard.tar").write_bytes(content)
            return path
        system.pipe("/order/shard.tar", content)
        return "memory://order/shard.tar"

    store.kind, store.fetched, read = request.param, [], Object.read
    monkeypatch.setattr(Object, "read", lambda *a: store.fetched.append(a[1:]) or read(*a))
    yield store
    system.store.pop("/order/shard.tar", None)


def look_no_further(monkeypatch):
    for limit in "AHEAD", "MOST_SAMPLES", "MOST_BYTES", "MOST_UNPACKED", "LOCAL_TAIL":
        monkeypatch.setattr(tar_order, limit, 0)
    monkeypatch.setattr(tar_order, "REMOTE_TAILS", [0])


def assert_refused_in_time(path, whole):
    data = WebDataset(path)

    def read():
        while samples := data.next(1):
            assert samples[0].keys() == whole

    with pytest.raises(dl.DataError, match=r"shard\.tar', the member '\d+\.\w+' is apart from"):
        read()


@pytest.mark.parametrize("name", BAD)
def test_no_half_sample_is_served(stored, name):
    assert_refused_in_time(stored(BAD[name]), {"__key__", "jpg", "cls"})


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("name", BAD_LATE)
def test_a_local_tar_is_looked_at_further(tmp_path, name, pack):
    (path := tmp_path / "shard.tar").write_bytes(pack(tar_of((n, b"") for n in BAD_LATE[name])))
    assert_refused_in_time(path, {"__key__"} | {n[-3:] for n in BAD_LATE[name] if "." in n})


@pytest.mark.parametrize("stored", ["remote", "large remote"], indirect=True)
@pytest.mark.parametrize("count", [20, COUNT])
@pytest.mark.parametrize("last", [[], ["stats.json"]])
def test_members_appended_to_a_remote_tar_are_seen_first(stored, count, last):
    names = GROUPED[: 2 * count] + [f"{n}.txt" for n in range(count)] + last
    assert_refused_in_time(stored(names), {"__key__", "jpg", "cls", "txt"})


@pytest.mark.parametrize("stored", ["large remote"], indirect=True)
def test_a_sample_that_the_tail_cuts_is_no_proof_of_order(stored, monkeypatch):
    path = stored(GROUPED + [f"{n}.{kind}" for n in range(COUNT) for kind in ("npy", "txt")])
    for tail in range(512, 16_000, 512):
        monkeypatch.setattr(tar_order, "REMOTE_TAILS", [tail, 32 << 10])
        assert_refused_in_time(path, {})


@pytest.mark.parametrize("name", [*BAD, *BAD_LATE])
@pytest.mark.mostly_slow
def test_halves_that_were_not_seen_in_time_are_refused_though_the_run_resumes_at_each_sample(
    stored, name, monkeypatch
):
    look_no_further(monkeypatch)
    path, state = stored((BAD | BAD_LATE)[name]), {"place": None}

    def resumed():
        (data := WebDataset(path)).load_state_dict(state)
        return data.next(1) and not state.update(data.state_dict())

    with pytest.raises(dl.DataError, match="is apart from"):
        list(iter(resumed, []))


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_the_last_paths_are_those_that_tarfile_wrote(tmp_path, form):
    names = ["first.a", f"{'long' * 30}/0.jpg", "é.txt", "1.cls"]
    with tarfile.open(path := tmp_path / "a.tar", "w", format=form) as tar:
        for name in names:
            (member := tarfile.TarInfo(name)).size = 700
            tar.addfile(member, io.BytesIO(b"1" * 700))
    archive, size = Archive(File(str(path))), path.stat().st_size
    assert archive.last_paths(size) == names
    assert archive.last_paths(size - 600) == names[1:]  # from inside the first one's contents


@pytest.mark.parametrize("name", GOOD)
@pytest.mark.mostly_slow
def test_good_tars_are_fetched_once_and_resume_anywhere(stored, name):
    data = WebDataset(path := stored(GOOD[name]))
    states, samples = [], []
    while states.append(data.state_dict()) or (more := data.next(1)):
        samples += more
    members = [value.decode() for each in samples for value in list(each.values())[1:]]
    assert members == GOOD[name]
    assert sum(stop - start for start, stop in stored.fetched) < 1.15 * stored.size
    for at in 1, 77, len(samples) - 1, len(samples):
        (resumed := WebDataset(path)).load_state_dict(states[at])
        assert resumed.next(10**6) == samples[at:]


def test_good_tars_that_need_all_their_names_checked(stored):
    again = GOOD["two kinds"][: COUNT // 2] * 2
    for names in again, [*IMAGES, LABELS[-1]]:
        assert len(WebDataset(stored(names)).next(10**6)) == COUNT


@pytest.mark.parametrize("name", [*BAD, *BAD_LATE])
def test_halves_that_were_not_seen_in_time_are_refused_in_the_end(stored, name, monkeypatch):
    look_no_further(monkeypatch)
    monkeypatch.setattr(Archive, "last_paths", lambda *_: [])
    with pytest.raises(dl.DataError, match="is apart from"):
        WebDataset(stored((BAD | BAD_LATE)[name])).next(10**6)


def test_a_loader_names_the_shard_and_the_member(tmp_path):
    names = [f"{n}.{kind}" for kind in ("jpg", "cls") for n in range(2000)]
    (tmp_path / "a.tar").write_bytes(tar_of((name, b"1") for name in names))
    with (
        dl.Loader(WebDataset(tmp_path).skip_errors(max_shards=1), 4, workers=0) as loader,
        pytest.raises(dl.DataError, match=r"a\.tar', the member '0\.cls'.*--sort=name"),
    ):
        loader.peek()
