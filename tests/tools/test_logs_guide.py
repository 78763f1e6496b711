"""The guide to odd lines runs as printed, training included, and finds what it planted."""

from tests.test_docs import FENCE, commands_in, read
from tricore_hf.cli import main


def test_the_guide_finds_its_planted_lines(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, example in FENCE.findall(read("docs/logs.md")):
        if language == "python":
            exec(example, names)
        for _, *arguments in commands_in(example) if language == "bash" else ():
            main(arguments)
    ranking = capsys.readouterr().out.partition("line  bits/byte  text\n")[2]
    assert [int(line.split()[0]) for line in ranking.splitlines()] == [200, 500, 800]
    assert "«root" in ranking
    assert len(names["scores"]) == 1000
