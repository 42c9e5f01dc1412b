from relax_cse.support.scoped_table import ScopedTable


def test_inner_scope_sees_and_shadows_the_outer():
    table = ScopedTable()
    table.set("a", 1)
    table.enter()
    assert table.get("a") == 1
    table.set("a", 2)
    assert table.get("a") == 2


def test_leaving_undoes_every_assignment():
    table = ScopedTable()
    table.set("a", 1)
    table.enter()
    for key, value in ("a", 2), ("a", 3), ("b", 4):
        table.set(key, value)
    table.leave()
    assert (table.get("a"), table.get("b")) == (1, None)


def test_scopes_unwind_one_at_a_time():
    table = ScopedTable()
    for depth in range(3):
        table.enter()
        table.set("depth", depth)
    seen = []
    for _ in range(3):
        table.leave()
        seen.append(table.get("depth"))
    assert seen == [1, 0, None]
