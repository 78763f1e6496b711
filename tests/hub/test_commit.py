"""Records name this package's commit, and never that of another project."""

import shutil
import subprocess

import pytest

from tricore_hf.train import record

pytestmark = pytest.mark.skipif(shutil.which("git") is None, reason="needs git")


def checkout(folder, project):
    for name in ("tricore_hf/__init__.py", "evaluation/results/runs.jsonl", "pyproject.toml"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f'[project]\nname = "{project}"\n')
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=no"]
    for command in ("init", "add .", "commit -m first", "rev-parse HEAD"):
        output = subprocess.check_output([*git, *command.split()], text=True)
    return output[:12]


@pytest.fixture
def commit_in(monkeypatch):
    def find(root):
        record._commit_of.cache_clear()
        monkeypatch.setattr(record, "_CHECKOUT", root)
        return record.commit()

    monkeypatch.delenv("TRICORE_COMMIT", raising=False)
    return find


def test_changed_code_is_marked_and_new_results_are_not(commit_in, tmp_path):
    head = checkout(tmp_path, "tricore-hf")
    (tmp_path / "evaluation/results/runs.jsonl").write_text("{}")
    assert commit_in(tmp_path) == head
    (tmp_path / "tricore_hf/new.py").touch()
    assert commit_in(tmp_path) == f"{head}-dirty"


@pytest.mark.parametrize(("project", "place"), [("mine", "."), ("mine", "venv/lib"), ("tricore-hf", "venv/lib")])
def test_an_installed_package_has_no_commit_unless_told(commit_in, tmp_path, monkeypatch, project, place):
    checkout(tmp_path, project)
    (tmp_path / place).mkdir(parents=True, exist_ok=True)
    assert commit_in(tmp_path / place) is None
    monkeypatch.setenv("TRICORE_COMMIT", "abc123")
    assert commit_in(tmp_path / place) == "abc123"
