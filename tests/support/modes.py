"""The mark of a test that is too slow for CI, or that downloads a model."""

import os

import pytest

IS_LONG = bool(os.environ.get("RELAX_CSE_LONG"))
LONG = pytest.mark.skipif(not IS_LONG, reason="set RELAX_CSE_LONG=1")


def in_ci(cases, one_in, *always):
    """Parameters of which CI runs a slice, with any that hold one of the words in `always`."""
    return [
        each
        if index % one_in == 0 or any(word in each for word in always)
        else pytest.param(each, marks=LONG)
        for index, each in enumerate(cases)
    ]
