"""Transformers 5.27 warns when a program reads `past_key_values` from an output, so the manual's examples do not."""

import logging

import pytest

from tests.test_docs import FENCE, read


@pytest.mark.parametrize(("page", "count"), [("docs/state.md", None), ("docs/model.md", 1)])
def test_the_examples_get_their_state_without_a_warning(page, count, monkeypatch):
    logged, names = [], {}
    monkeypatch.setattr(logging.Logger, "warning_once", lambda _, message, *values: logged.append(message))
    for example in [text for language, text in FENCE.findall(read(page)) if language == "python"][:count]:
        exec(example, names)
    assert logged == []
    assert names["cache"].seen_tokens > 0
