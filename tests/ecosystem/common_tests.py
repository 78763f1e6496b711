"""Imports Transformers' `ModelTesterMixin` from its source distribution, which `make test` unpacks into .venv."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

import pytest
import transformers

PACKAGE = "transformers_tests"


def _add_module(name, **attributes):
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(attributes)


def import_model_tester_mixin():
    pytest.importorskip("parameterized")
    target = Path(".venv", "sources", f"transformers-{transformers.__version__}")
    folder = Path(__file__).parents[2] / target / "tests"
    if not folder.is_dir():
        pytest.skip(f"needs `make {target}`", allow_module_level=True)
    _add_module(PACKAGE, __path__=[str(folder)])
    # The mixin imports these two, which the distribution leaves out.
    _add_module(f"{PACKAGE}.exporters.test_export", ExportTesterMixin=type("ExportTesterMixin", (), {}))
    _add_module(f"{PACKAGE}.generation.test_utils", GenerationTesterMixin=type("GenerationTesterMixin", (), {}))
    return importlib.import_module(f"{PACKAGE}.test_modeling_common").ModelTesterMixin
