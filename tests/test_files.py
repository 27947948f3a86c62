import pytest

from gepard_train import GepardError, files


def test_a_failed_write_leaves_what_was_there(tmp_path):
    folder = tmp_path / "folder"
    files.write_text(folder / "file", "old")
    with pytest.raises(KeyError), files.atomic_file(folder / "file") as scratch:
        scratch.write_text("new")
        raise KeyError
    with pytest.raises(KeyError), files.atomic_folder(folder) as scratch:
        (scratch / "file").write_text("new")
        raise KeyError
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["old"]


def test_a_replacement_killed_between_its_renames_is_undone(tmp_path):
    files.write_text(files.beside(tmp_path / "folder", "old") / "file", "old")
    files.restore_folder(tmp_path / "folder")
    assert (tmp_path / "folder" / "file").read_text() == "old"


def test_a_later_format_is_refused(tmp_path):
    files.write_json(tmp_path / "a.json", {"format_version": 2})
    with pytest.raises(GepardError, match="Upgrade"):
        files.read_stamped(tmp_path / "a.json", 1)
