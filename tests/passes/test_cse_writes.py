"""No merge may show through a write, and an unrelated write may block none."""

import pytest

from relax_cse import Reason
from tests.support.script import check_kept, check_lines

HELPERS = """
    @R.function(private=True)
    def overwrite(p: V, q: V) -> V:
        return bump(p)

    @R.function(private=True)
    def first(p: V, q: V) -> V:
        return p

    @R.function(private=True)
    def fresh(p: V) -> V:
        return R.cos(p)
"""
TWINS = (
    HELPERS
    + """
    @R.function(pure=False)
    def main(x: V, y: V, c: FLAG):
        t = R.negative(x)
        other = R.negative(y)
        {before}
        a = R.exp(t)
        {between}
        b = R.exp(t)  #> b = a
        {after}
        return R.add(a, b)  #> return R.add(a, a)
"""
)

# Each of these writes to `@`, by a different road.
WRITES = {
    "in place": "w = bump(@)",
    "kernel": "Module.inc(@)",
    "kernel's output": "Module.twice(x, @)",
    "known packed": 'R.call_packed("tvm.contrib.random.uniform", 1, 2, 0.0, 1.0, @)',
    "unknown packed": 'R.call_packed("mystery", @)',
    "unknown packed, in a tuple": 'R.call_packed("mystery", (x, (@,)))',
    "pure packed that returns nothing": 'R.call_pure_packed("mystery", @, ty_args=R.Tuple())',
    "in-place packed": 'w = R.call_inplace_packed("f", @, inplace_indices=[0], ty_args=V)',
    "python": 'w = R.call_py_func("f", (@,), out_ty=V)',
    "alias": "v = @; w = bump(v)",
    "tuple": "p = (x, @); v = p[1]; w = bump(v)",
    "cast": "v = R.match_cast(@, VAGUE); u = R.match_cast(v, V); w = bump(u)",
    "view": "v = R.memory.view(@); w = bump(v)",
    "reshape": "v = R.reshape(@, (4,)); w = bump(v)",
    "times one": 'v = R.multiply(@, R.const(1, "float32")); w = bump(v)',
    "packed identity": 'v = R.call_pure_packed("mystery", @, ty_args=V); w = bump(v)',
    "callee": "w = Module.overwrite(@, x)",
    "callee's result": "v = Module.first(@, x); w = bump(v)",
    "made closure": (
        "f = R.make_closure(Module.first, (x,)); "
        "v = R.invoke_pure_closure(f, (@,), ty_args=V); w = bump(v)"
    ),
    "branch": "if c:\n    Module.inc(@)\n    v = x\nelse:\n    v = x",
    "result of an if": "if c:\n    v = R.sin(y)\nelse:\n    v = @\nw = bump(v)",
    "closure": "def f() -> V:\n    return bump(@)\nw = f()",
    "closure's result": "def f() -> V:\n    return @\nv = f()\nw = bump(v)",
    "closure in a closure": (
        "def f() -> V:\n    return bump(@)\ndef g() -> V:\n    return f()\nw = g()"
    ),
    "closure given away": 'def f() -> V:\n    return @\nR.call_packed("mystery", f)',
}


def twins(before="", between="", after=""):
    def indented(code):
        return code.replace("\n", "\n" + " " * 8)

    return TWINS.format(before=indented(before), between=indented(between), after=indented(after))


@pytest.mark.parametrize("road", WRITES)
@pytest.mark.parametrize(
    ("where", "target", "reason"),
    [
        ("between", "t", Reason.OPERAND_WRITTEN),
        ("between", "a", Reason.RESULT_WRITTEN),
        ("after", "a", Reason.RESULT_WRITTEN),
        ("after", "b", Reason.RESULT_WRITTEN),
    ],
)
def test_write_blocks_the_merge(road, where, target, reason):
    check_kept(twins(**{where: WRITES[road].replace("@", target)}), reason)


@pytest.mark.parametrize("road", WRITES)
@pytest.mark.parametrize(
    ("where", "target"), [("before", "t"), ("between", "other"), ("after", "t")]
)
def test_harmless_write_blocks_nothing(road, where, target):
    check_lines(twins(**{where: WRITES[road].replace("@", target)}))


@pytest.mark.parametrize(
    "code",
    [
        'R.print(t, a, format="{} {}")',
        'R.assert_op(c, [t, a], format="{} {}")',
        "Module.twice(t, other)",
        "w = Module.overwrite(other, t)",
        "v = Module.fresh(t); w = bump(v)",
        "v = Module.first(other, t); w = bump(v)",
        "p = (t, a, other); v = p[2]; w = bump(v)",
        'v = R.multiply(t, R.const(2, "float32")); w = bump(v)',
        "v = R.concat((t, a)); R.call_packed('mystery', v)",
        'v = R.call_pure_packed("mystery", t, a, ty_args=V)',
        'v = R.call_dps_packed("mystery", (t, a), out_ty=V); w = bump(v)',
        "R.memory.kill_tensor(other)",
        "def never_called() -> V:\n    return bump(t)",
    ],
)
def test_reading_blocks_nothing(code):
    check_lines(twins(between=code))


def test_write_changes_no_shape():
    source = """
        def main(x: V):
            a = R.{0}(x)
            w = bump(x)
            b = R.{0}(x)  #> b = a
            return (w, b)  #> return (w, a)
    """
    check_lines(source.format("shape_of"))
    check_lines(source.format("zeros_like"))
    check_kept(source.format("sum"), Reason.OPERAND_WRITTEN)


def test_twins_after_a_write_merge_with_each_other():
    check_lines("""
        @R.function(pure=False)
        def main(x: V):
            a = R.exp(x)
            Module.inc(x)
            b = R.exp(x)
            c = R.exp(x)  #> c = b
            return (a, c)  #> return (a, b)
    """)


def test_overwritten_twin_does_not_hide_a_clean_one():
    check_lines("""
        def main(x: V):
            a = R.exp(x)
            b = R.exp(x)
            w = bump(b)
            c = R.exp(x)  #> c = a
            return (w, c)  #> return (w, a)
    """)


def test_output_of_an_overwritten_local_is_no_candidate():
    source = """
        @R.function(pure=False)
        def main(x: V):
            with R.dataflow():
                a = R.exp(x)
                out = a
                R.output(out)
            Module.inc(out)
            b = R.exp(x)
            return (out, b)
    """
    check_kept(source, Reason.RESULT_WRITTEN)


def test_write_in_one_branch_does_not_reach_the_other():
    check_lines("""
        @R.function(pure=False)
        def main(x: V, c: FLAG):
            a = R.exp(x)
            if c:
                Module.inc(x)
                r = R.exp(x)
            else:
                b = R.exp(x)  #> b = a
                r = R.sin(b)  #> r = R.sin(a)
            after = R.exp(x)
            return (r, after)
    """)


def test_reads_of_one_field_merge_though_it_is_written():
    check_lines("""
        def main(t: R.Tuple(V, V)):
            u = t[0]
            w = bump(u)
            v = t[0]  #> v = u
            return (w, v)  #> return (w, u)
    """)


@pytest.mark.parametrize("value", ["R.exp(x)", "t[0]", "R.shape([4])"])
@pytest.mark.parametrize("killed", ["a", "b"])
def test_killed_variable_neither_survives_nor_merges(value, killed):
    source = f"""
        @R.function(pure=False)
        def main(x: V, t: R.Tuple(V, V)):
            a = {value}
            b = {value}
            R.vm.kill_object({killed})
            return {"b" if killed == "a" else "a"}
    """
    check_kept(source, Reason.KILLED)


def test_parameters_may_be_one_tensor():
    source = """
        def main(x: V, y: V):
            a = R.exp(x)
            w = bump(y)
            b = R.exp(x)
            return (a, b, w)
    """
    check_kept(source, Reason.OPERAND_WRITTEN)


def test_unknown_code_may_write_later_to_what_it_was_given():
    poke = 'R.call_packed("poke")'
    check_kept(twins(before='R.call_packed("keep", t)', between=poke), Reason.OPERAND_WRITTEN)
    check_lines(twins(before='R.call_packed("keep", other)', between=poke))


def test_pure_packed_calls_may_share_hidden_state():
    source = """
        def main(x: V):
            v = R.call_pure_packed("view", ty_args=V)
            a = R.exp(v)
            w = R.call_pure_packed("update", x, ty_args=V)
            b = R.exp(v)
            return (a, b, w)
    """
    check_kept(source, Reason.OPERAND_WRITTEN)


def test_views_on_one_storage_overlap():
    source = """
        @R.function(pure=False)
        def main(x: V):
            s = R.memory.alloc_storage(R.shape([16]), 0, "global", "float32")
            t = R.memory.alloc_tensor(s, 0, R.shape([4]), "float32")
            u = R.memory.alloc_tensor(s, 0, R.shape([4]), "float32")
            a = R.exp(t)
            Module.twice(x, u)
            b = R.exp(t)
            return (a, b)
    """
    check_kept(source, Reason.ALLOCATES, Reason.OPERAND_WRITTEN)


def test_written_constant_is_not_its_equal():
    check_kept(
        """
        @R.function(pure=False)
        def main():
            k = R.const([1, 2, 3, 4], "float32")
            h = R.const([1, 2, 3, 4], "float32")
            a = R.exp(k)
            b = R.exp(h)
            Module.inc(h)
            return (a, b)
    """,
        Reason.CONSTANT_WRITTEN,
        Reason.CONSTANT_WRITTEN,
    )


def test_writing_one_constant_leaves_the_others_constant():
    check_lines("""
        @R.function(pure=False)
        def main():
            a = R.exp(R.const([1, 2, 3, 4], "float32"))
            Module.inc(R.const([0, 0, 0, 0], "float32"))
            b = R.exp(R.const([1, 2, 3, 4], "float32"))  #> b = a
            return (a, b)  #> return (a, a)
    """)


CALLER = """
    @R.function(private=True)
    def pair(p: V) -> R.Tuple(V, V):
        a = R.exp(p)
        b = R.exp(p)  #> b = a
        return (a, b)  #> return (a, a)

    @R.function(private=True)
    def relay(p: V) -> R.Tuple(V, V):
        return Module.pair(p)

    def main(x: V):
        t = Module.relay(x)
        u = t[0]
        other = R.sin(x)
        w = bump({})
        return (w, t[1])
"""


def test_caller_that_writes_a_result_blocks_a_merge_in_the_callee():
    (decision,) = check_kept(CALLER.format("u"), Reason.RESULT_WRITTEN)
    assert decision.function == "pair" and str(decision).endswith("by a caller")
    check_lines(CALLER.format("other"))


def test_closure_that_is_returned_may_be_run():
    source = """
        def main(x: V):
            a = R.exp(x)
            b = R.exp(x)
            def f() -> V:
                return bump(b)
            return (a, f)
    """
    check_kept(source, Reason.RESULT_WRITTEN)


def test_closure_reads_its_captures_at_each_call():
    source = """
        def main(x: V):
            t = R.negative(x)
            def f() -> V:
                return R.exp(t)
            a = f()
            w = bump(t)
            b = f()
            return (a, b, w)
    """
    check_kept(source, Reason.OPERAND_WRITTEN)


def test_write_is_found_through_mutual_recursion():
    source = """
        @R.function(private=True)
        def even(p: V, q: V, c: FLAG) -> V:
            if c:
                r = Module.odd(q, p, R.logical_not(c))
            else:
                r = R.sin(p)
            return r

        @R.function(private=True)
        def odd(p: V, q: V, c: FLAG) -> V:
            w = bump(p)
            return Module.even(q, q, c)

        def main(x: V, c: FLAG):
            a = R.exp(x)
            b = R.exp(x)
            r = Module.even(R.cos(x), b, c)
            return (a, r)
    """
    check_kept(source, Reason.RESULT_WRITTEN)


def test_callee_that_writes_only_its_own_buffer_merges():
    check_lines("""
        @R.function(private=True)
        def work(p: V) -> V:
            t = R.exp(p)
            return bump(t)

        def main(x: V):
            a = Module.work(x)
            b = Module.work(x)  #> b = a
            return R.add(a, b)  #> return R.add(a, a)
    """)
