"""Key files: writing them, reading them, and keeping them out of errors."""

import pytest
import zmq.auth
from click.testing import CliRunner

import dataloader as dl
from dataloader.cli.main import keygen, serve
from dataloader.transport.tcp.keys import read_key, write_key
from tests.support import Numbers

PASTED = "a/b" + "Xy7#" * 9 + "q"  # 40 characters of Z85, whose alphabet has a slash


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.delenv("DATALOADER_KEY", raising=False)
    write_key(tmp_path / "key")
    return tmp_path / "key"


def test_keygen_writes_a_new_owner_only_certificate(file, tmp_path, caplog):
    caplog.set_level("INFO", "dataloader")
    result = CliRunner().invoke(keygen, [str(tmp_path / "new")])
    key = read_key(tmp_path / "new")
    assert (tmp_path / "new").stat().st_mode & 0o777 == 0o600
    assert zmq.auth.load_certificate(key.path) == (key.public, key.secret)
    assert key.secret != read_key(file).secret
    assert key.path in caplog.text
    assert key.secret.decode() not in result.output + caplog.text + repr(key)


def test_nothing_is_overwritten_or_written_through_a_link(file, tmp_path):
    before = file.read_bytes()
    (tmp_path / "link").symlink_to(tmp_path / "target")
    for name in (file, tmp_path / "link"):
        with pytest.raises(dl.ConfigError, match="never overwritten"):
            write_key(name)
    assert file.read_bytes() == before
    assert not (tmp_path / "target").exists()


def test_without_a_key_the_command_to_run_is_named(file):
    with pytest.raises(dl.ConfigError, match="dataloader keygen FILE"):
        dl.serve(Numbers(4), bind="tcp://127.0.0.1:0")
    with pytest.raises(dl.ConfigError, match="dataloader keygen FILE"):
        dl.connect("tcp://127.0.0.1:0")
    with pytest.raises(dl.ConfigError, match=r"no_such_file.*dataloader keygen FILE"):
        read_key(file.with_name("no_such_file"))


def test_the_environment_gives_the_default(file, tmp_path, monkeypatch):
    write_key(tmp_path / "other")
    monkeypatch.setenv("DATALOADER_KEY", str(file))
    assert read_key(None) == read_key(file) != read_key(tmp_path / "other")


def test_a_file_saved_on_windows_is_the_same_key(file):
    key = read_key(file)
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_key(file) == key


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda text, key: "", "not a whole key"),
        (lambda text, key: text[:-5], "not a whole key"),
        (lambda text, key: text.split("    secret-key")[0], "not a whole key"),
        (lambda text, key: text.replace(key.public.decode(), PASTED), "not a whole key"),
        (lambda text, key: text.replace(key.secret.decode(), "é" * 20), "not a whole key"),
        (lambda text, key: text.replace('version = "1"', 'version = "2"'), "upgrade"),
    ],
)
def test_a_damaged_file_is_refused_and_not_quoted(file, damage, problem):
    key = read_key(file)
    file.write_text(damage(file.read_text(), key), encoding="utf-8")
    with pytest.raises(dl.ConfigError, match=problem) as caught:
        read_key(file)
    assert key.secret.decode()[:20] not in str(caught.value)


@pytest.mark.parametrize("given", [PASTED, f"{PASTED}\n", f'secret-key = "{PASTED}"'])
def test_a_key_pasted_in_place_of_its_path_is_not_repeated(given, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    errors = [CliRunner().invoke(serve, ["job.toml", "--key", given]).exception]
    for form in (given, given.encode()):
        with pytest.raises(dl.ConfigError) as caught:
            read_key(form)
        errors.append(caught.value)
    for error in errors:
        assert "not its contents" in str(error)
        assert PASTED not in str(error)
