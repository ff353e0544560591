import pytest

from forerun.utils.atomic import atomic_write


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_writers_of_a_shared_file_do_not_mix(tmp_path):
    path = tmp_path / "file"
    with atomic_write(path, shared=True) as slow:
        slow.write_text("slow")
        with atomic_write(path, shared=True) as quick:
            quick.write_text("quick")
        assert path.read_text() == "quick"
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "slow"


def test_a_write_clears_only_what_dead_writers_left(tmp_path):
    for name in ("file.0123456789ab.partial", "other.ba9876543210.partial", "download.partial"):
        (tmp_path / name).write_text("half")
    with atomic_write(tmp_path / "file", shared=True) as partial:
        partial.write_text("whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["download.partial", "file"]
