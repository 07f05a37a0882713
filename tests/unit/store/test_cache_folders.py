import os
import subprocess
import sys
from pathlib import Path

import pytest

from goldens.errors import GoldensError
from goldens.store import cache_folders

MEGABYTE = 1 << 20


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home folder and a temporary folder of the test's own, on a disk that counts as large enough."""
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(cache_folders, "_MIN_FREE_BYTES", 0)
    return tmp_path / "home"


def used_earlier(root, digit, days_ago):
    """Make a cache folder of one megabyte in another process, which then ends. Return the folder."""
    claim = "import sys; from goldens.store.cache_folders import claim; print(claim(*sys.argv[1:]), end='')"
    folder = Path(subprocess.check_output([sys.executable, "-c", claim, root, digit * 24], text=True))
    (folder / "kernel.so").write_bytes(os.urandom(MEGABYTE))
    os.utime(folder / "lock", (0, (folder / "lock").stat().st_mtime - days_ago * 86400))
    return folder


def test_the_default_is_in_the_users_cache_folder(home, tmp_path, monkeypatch):
    assert cache_folders.choose_root("", "scratch") == f"{home}/.cache/goldens"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    assert cache_folders.choose_root("", "scratch") == f"{tmp_path}/elsewhere/goldens"


@pytest.mark.parametrize("name", ["a file", "with space"])
def test_a_home_that_cannot_be_used_gives_way_to_the_temporary_folder(home, tmp_path, monkeypatch, name):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / name.removeprefix("a ")))
    assert cache_folders.choose_root("", "scratch") == f"{tmp_path}/tmp/goldens-cache-{os.getuid()}"


def test_nothing_is_kept_if_the_cache_is_off_or_the_disk_is_full(home, monkeypatch):
    assert cache_folders.choose_root("off", "scratch") == "scratch" and not home.exists()
    monkeypatch.setattr(cache_folders, "_MIN_FREE_BYTES", 1 << 62)
    assert cache_folders.choose_root("", "scratch") == "scratch"


@pytest.mark.parametrize(("name", "cause"), [("my cache", "spaces"), ("file/cache", "not a directory")])
def test_a_given_folder_that_cannot_be_used_is_refused_with_the_cause(tmp_path, name, cause):
    (tmp_path / "file").touch()
    with pytest.raises(GoldensError, match=f"{cause}.*--compile-cache"):
        cache_folders.choose_root(str(tmp_path / name), "scratch")


def test_a_folder_is_private_and_one_that_others_can_write_is_refused(tmp_path):
    folder = Path(cache_folders.claim(str(tmp_path), "a" * 24))
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o770)
    with pytest.raises(GoldensError, match="another user can write"):
        cache_folders.claim(str(tmp_path), "a" * 24)


def test_a_folder_that_another_user_made_under_our_name_is_refused(tmp_path, monkeypatch):
    user = os.getuid() + 1
    (tmp_path / f"goldens-{user}-{'a' * 24}").mkdir(mode=0o700)
    monkeypatch.setattr(os, "getuid", lambda: user)
    with pytest.raises(GoldensError, match="another user can write"):
        cache_folders.claim(str(tmp_path), "a" * 24)


def test_trimming_deletes_the_folders_that_were_used_longest_ago_and_nothing_else(tmp_path):
    kept = [used_earlier(tmp_path, "1", days_ago=1), used_earlier(tmp_path, "3", days_ago=2)]
    used_earlier(tmp_path, "2", days_ago=3)
    kept += [tmp_path / "goldens-runs", tmp_path / f"goldens-{os.getuid() + 1}-{'4' * 24}"]
    for folder in kept[2:]:
        folder.mkdir()
        (folder / "data").write_bytes(os.urandom(MEGABYTE))
    cache_folders.trim(str(tmp_path), int(2.5 * MEGABYTE))
    assert set(tmp_path.iterdir()) == set(kept)


def test_trimming_keeps_a_folder_that_a_run_is_using(tmp_path):
    in_use = used_earlier(tmp_path, "1", days_ago=9)
    used_earlier(tmp_path, "2", days_ago=1)
    cache_folders.claim(str(tmp_path), "1" * 24)
    cache_folders.trim(str(tmp_path), 0)
    assert list(tmp_path.iterdir()) == [in_use] and (in_use / "kernel.so").exists()


def test_the_limit_is_a_number_of_megabytes(monkeypatch):
    monkeypatch.setenv("GOLDENS_COMPILE_CACHE_MB", " 20 ")
    assert cache_folders.max_bytes() == 20 * MEGABYTE
    monkeypatch.setenv("GOLDENS_COMPILE_CACHE_MB", "4GB")
    with pytest.raises(GoldensError, match="whole number of megabytes"):
        cache_folders.max_bytes()
