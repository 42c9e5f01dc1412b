import inspect

import pytest

from relax_cse.analysis import facts

pytest.register_assert_rewrite("tests.support.script")


@pytest.fixture(autouse=True)
def _forget_declarations(monkeypatch):
    monkeypatch.setattr(facts, "_TABLE", dict(facts._TABLE))


@pytest.fixture(autouse=True)
def _parse_quickly(monkeypatch):
    monkeypatch.setattr(inspect, "getouterframes", _outer_frames)


def _outer_frames(frame, context=1):
    """TVMScript asks for these at each `def`, and reads the source of only the nearest three.

    Finding the source of all the others would take longer than the parsing.
    """
    frames = []
    while frame:
        code = frame.f_code
        if len(frames) < 3 and not code.co_filename.startswith("<"):
            place = inspect.getframeinfo(frame, context)
        else:
            place = code.co_filename, frame.f_lineno, code.co_name, None, None
        frames.append(inspect.FrameInfo(frame, *place))
        frame = frame.f_back
    return frames
