import pytest

from tta_methods import InputError
from tta_methods.config.yaml_files import read_config
from tta_methods.data.classes import read_class_names
from tta_methods.inference.prediction_table import parse_csv_variants

LEGACY_CLASS_LISTS = [
    ("cp1250", "kočka pes žába kůň"),
    ("cp1250", "żółw koń łoś"),
    ("cp1250", "čáp pes"),
    ("cp1251", "кошка собака"),
    ("cp1252", "crème piña"),
    ("cp1254", "kuş köpek"),
    ("shift_jis", "猫 犬 飛行機 自動車"),
    ("shift_jis", "猫 車 花"),
    ("gbk", "猫 狗 飞机"),
]


@pytest.mark.parametrize(("encoding", "text"), [*LEGACY_CLASS_LISTS, ("utf-16-le", "cat dog")])
def test_read_class_names_refuses_an_ambiguous_encoding(encoding, text, tmp_path):
    (path := tmp_path / "classes.txt").write_text(text.replace(" ", "\n"), encoding)
    with pytest.raises(InputError, match=r"text encoding .* Save it as UTF-8"):
        read_class_names(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252", "cp1250"])
@pytest.mark.parametrize("names", [["café", "Vögel", "Straße"], ["Éléphant", "cat"], ["Käfer", "Hund"]])
def test_read_class_names_decodes_an_unambiguous_encoding(encoding, names, tmp_path):
    (path := tmp_path / "classes.txt").write_text("\r\n\r\n".join(names), encoding)
    assert read_class_names(path) == names


@pytest.mark.parametrize(("encoding", "text"), LEGACY_CLASS_LISTS)
def test_csv_readings_include_the_original_text(encoding, text):
    expected = [["image", "class"], *([f"{name}.png", name] for name in text.split())]
    content = "\r\n".join(map(";".join, expected)).encode(encoding)
    assert expected in [list(rows) for rows, _ in parse_csv_variants(content)]


def test_read_config_decodes_like_a_class_file(tmp_path):
    (path := tmp_path / "config.yaml").write_text("DESC: Vögel im Café\n", "cp1252")
    assert read_config(path) == {"DESC": "Vögel im Café"}
    path.write_text("DESC: 猫と犬\n", "shift_jis")
    with pytest.raises(InputError, match="text encoding"):
        read_config(path)
    path.write_text("DESC: [a\n", "utf-8")
    with pytest.raises(InputError, match=r'in ".*config\.yaml", line 1'):
        read_config(path)
