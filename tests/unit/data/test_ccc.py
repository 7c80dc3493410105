import pytest

from tta_methods.cli import main


@pytest.mark.parametrize("subcommand", ["run", "fetch"])
def test_missing_ccc_error_gives_the_generator_command(subcommand, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([subcommand, "--cfg", "ccc/source"]) == 1
    message = capsys.readouterr().err
    assert "github.com/oripress/CCC" in message and "mlcloud" not in message
    assert "generate.py --imagenetval" in message and "--baseline 20 --processind 3" in message
