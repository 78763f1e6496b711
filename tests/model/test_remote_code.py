"""A checkpoint's own copy of the code, run in other processes."""

import shutil
from types import SimpleNamespace

import torch

from tests.model.helpers import TEXT_BLOCK, assert_close, assert_equal, cache_after, make_model, random_ids, run_script
from tricore_hf import TriCoreForCausalLM


def publish(checkpoint, home):
    """Lay the checkpoint out as a downloaded Hub repository, for which Transformers checks every file's imports."""
    repository, commit = home / "hub" / "models--someone--tricore", "0" * 40
    shutil.copytree(checkpoint, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)


def run_on_a_checkpoint(script, folder):
    torch.manual_seed(0)
    # Without the table, the roles are a buffer of a module that has no parameters, which loading is apt to skip.
    model, ids = make_model(use_token_gate_table=False, **TEXT_BLOCK), random_ids(2, 12)
    model.save_pretrained(folder / "folder")
    publish(folder / "folder", folder / "home")
    cache_after(model, ids[:, :4]).save(folder / "state.safetensors")
    torch.save(ids, folder / "ids.pt")
    log = run_script(script, folder).stderr
    expected = {
        "head_dim": 5,
        "hidden": model.model(ids).last_hidden_state,
        "logits": model(ids).logits,
        "beams": model.generate(ids, max_new_tokens=4, num_beams=2),
    }
    results = torch.load(folder / "results.pt")
    return SimpleNamespace(model=model, log=log, expected=expected, results=results)


def test_a_checkpoint_needs_only_torch_and_transformers(tmp_path):
    run = run_on_a_checkpoint("without_the_package.py", tmp_path)
    assert_close(run.results["folder"], run.expected)
    assert_close(run.results["someone/tricore"], run.expected)
    assert_close(run.results["resumed"], run.expected["logits"][:, 4:])
    assert_close(run.results["saved again"], run.expected["logits"])
    assert_equal(TriCoreForCausalLM.from_pretrained(tmp_path / "saved_again").state_dict(), run.model.state_dict())
    logits, head = run.results["classifier"]
    assert_close(logits, run.expected["hidden"][:, -1] @ head.mT)
    assert "the kernels come with the tricore_hf package" in run.log


def test_remote_code_uses_the_installed_kernels_and_shares_caches_with_the_installed_class(tmp_path):
    run = run_on_a_checkpoint("beside_the_package.py", tmp_path)
    operators = [f"tricore.numba_{name}.default" for name in ("memory", "surprise_scan", "trace_scan")]
    assert run.results["operators"] == operators
    assert "falls back" not in run.log
    assert_close(run.results["compiled"], run.expected["logits"])
    for direction in ("to installed", "to remote"):
        assert_close(
            run.results[direction], {"streamed": run.expected["logits"][:, -1], "beams": run.expected["beams"]}
        )
