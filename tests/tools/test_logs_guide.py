"""The guide to odd lines runs as printed, training included, and finds what it planted."""

import torch

from tests.test_docs import FENCE, commands_in, read
from tricore_hf.cli import main
from tricore_hf.loading import load_model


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

    # The guide says that here the surprise gate is only weakly correlated with the loss.
    ids = torch.tensor([list("".join(names["today"]).encode())])
    with torch.no_grad():
        output = load_model("runs/logs", "cpu")[0](ids, output_gates=True)
    losses = torch.nn.functional.cross_entropy(output.logits[0, :-1], ids[0, 1:], reduction="none")
    assert torch.corrcoef(torch.stack([output.gates[0].surprise[0, 1:], losses]))[0, 1].abs() < 0.3
