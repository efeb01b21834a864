import pytest

from spyrit_deepem.utils.files import find_unused_path, write_atomically


def test_failed_write_keeps_the_existing_file(tmp_path):
    path = tmp_path / "result.txt"
    path.write_text("original")
    with pytest.raises(KeyboardInterrupt), write_atomically(path, True) as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert path.read_text() == "original"
    assert list(tmp_path.iterdir()) == [path]


def test_existing_sidecar_file_prevents_the_whole_write(tmp_path):
    sidecar_path = tmp_path / "cube.img"
    sidecar_path.write_text("original")
    with (
        pytest.raises(FileExistsError, match=r"cube\.img exists; pass overwrite=True"),
        write_atomically(tmp_path / "cube.hdr", False) as temporary_path,
    ):
        temporary_path.write_text("header")
        temporary_path.with_suffix(".img").write_text("pixels")
    assert list(tmp_path.iterdir()) == [sidecar_path]
    assert sidecar_path.read_text() == "original"


def test_unused_path_gets_the_first_free_number(tmp_path):
    (tmp_path / "demo.png").touch()
    (tmp_path / "demo-2.png").touch()
    assert find_unused_path(tmp_path / "demo.png") == tmp_path / "demo-3.png"
    assert find_unused_path(tmp_path / "other.png") == tmp_path / "other.png"


def test_temporary_directory_has_the_default_permissions(tmp_path):
    (tmp_path / "reference").mkdir()
    with write_atomically(tmp_path / "result.txt", False) as temporary_path:
        assert temporary_path.parent.stat().st_mode == (tmp_path / "reference").stat().st_mode
        temporary_path.touch()
