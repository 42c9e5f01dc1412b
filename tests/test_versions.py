import importlib.metadata
import sys

import pytest
from packaging.requirements import Requirement

from relax_cse import _versions

MEND = 'pip install "apache-tvm>=0.27,<0.28" "apache-tvm-ffi>=0.1.14.post0,<0.1.15"'


@pytest.mark.parametrize(
    ("module", "version"),
    [("tvm", v) for v in ("0.26.0", "0.28.0", "0.270.0")]
    + [("tvm_ffi", v) for v in ("0.1.13.post3", "0.1.15.post1", "0.1.16")],
)
def test_unsupported_version_gives_the_command_that_mends_it(monkeypatch, module, version):
    monkeypatch.setattr(sys.modules[module], "__version__", version)
    with pytest.raises(ImportError) as raised:
        importlib.reload(_versions)
    assert f"found {version}" in str(raised.value) and MEND in str(raised.value)


def test_missing_tvm_gives_it_too(monkeypatch):
    monkeypatch.setitem(sys.modules, "tvm", None)
    with pytest.raises(ImportError, match=r"failed to load.*pip install"):
        importlib.reload(_versions)


def test_the_command_matches_the_declared_dependencies():
    declared = map(Requirement, importlib.metadata.requires("relax-cse"))
    required = [each for each in declared if "apache" in each.name and not each.marker]
    for requirement in required:
        assert any(Requirement(quoted) == requirement for quoted in MEND.split('"')[1::2])
    assert len(required) == 2
