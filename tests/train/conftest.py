import pytest

from tricore_hf.cli import main

TEXT = "".join(f"Line {i % 7}: the café's quick brown fox jumps.\n" for i in range(120))
TINY = ["--model.hidden_size=32", "--model.num_heads=2", "--model.num_hidden_layers=1", "--context=16", "--progress=no"]


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


@pytest.fixture
def tricore(capsys):
    """Run the command in this process, and return what it printed."""

    def run(*arguments):
        capsys.readouterr()
        main([str(x) for x in arguments])
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="session")
def mutation_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mutation")
    main(["train", "--track", "mutation", "--steps", "150", "--output_dir", str(folder), "--progress", "false"])
    return folder
