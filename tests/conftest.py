import pytest

from relax_cse.ops import facts

pytest.register_assert_rewrite("tests.support.script")


@pytest.fixture(autouse=True)
def _forget_declarations(monkeypatch):
    monkeypatch.setattr(facts, "_TABLE", dict(facts._TABLE))
