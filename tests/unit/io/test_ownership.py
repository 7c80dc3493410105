import os

import pytest

from tta_methods.io.ownership import OutputKind, OwnershipError, lock_output, validate_output, write_output

TABLE = OutputKind("a table", lambda path: path.read_text().startswith("table"), is_editable=True)


def write_table(path, text):
    with write_output(path, TABLE) as temporary:
        temporary.write_text(text)


def test_write_output_replaces_legacy_and_unedited_files_only(tmp_path):
    (path := tmp_path / "table").write_text("table from an earlier release")
    write_table(path, "table 1")
    write_table(path, "table 2")
    path.write_text("table 2, edited")
    with pytest.raises(OwnershipError, match="was edited"):
        write_table(path, "table 3")
    assert path.read_text() == "table 2, edited"


def test_write_output_applies_to_the_target_of_a_symlink(tmp_path):
    (link := tmp_path / "link").symlink_to(target := tmp_path / "target")
    write_table(link, "table 1")
    assert link.is_symlink() and target.read_text() == "table 1"
    (other_link := tmp_path / "other_link").symlink_to(user_file := tmp_path / "user_file")
    user_file.write_bytes(b"\xff")
    with pytest.raises(OwnershipError, match="is not a table"):
        write_table(other_link, "table 1")
    assert user_file.read_bytes() == b"\xff"


def test_validate_output_rejects_aliases_and_parents_of_an_input(tmp_path):
    write_table(source := tmp_path / "source", "table")
    os.link(source, tmp_path / "hard_link")
    (tmp_path / "symlink").symlink_to(source)
    for path in (source, tmp_path / "hard_link", tmp_path / "symlink", tmp_path):
        with pytest.raises(OwnershipError, match="also in use"):
            validate_output(path, TABLE, [source])


def test_lock_output_is_exclusive_until_released_or_collected(tmp_path):
    (link := tmp_path / "link").symlink_to(path := tmp_path / "table")
    with lock_output(path, TABLE), pytest.raises(OwnershipError, match="locked"):
        lock_output(link, TABLE)
    lock_output(path, TABLE)
    lock_output(path, TABLE).release()
