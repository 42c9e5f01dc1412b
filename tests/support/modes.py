"""The mark of a test that is too slow for CI, or that downloads a model."""

import os

import pytest

LONG = pytest.mark.skipif(not os.environ.get("RELAX_CSE_LONG"), reason="set RELAX_CSE_LONG=1")
