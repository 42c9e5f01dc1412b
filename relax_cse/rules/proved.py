"""The rules that `check_rule` proves, for showing without a solver. A test holds it to that."""

PROVED = frozenset(
    """absorb_negation absorption cancel_integers cast_of_cast compared_with_itself concat_of_one
    de_morgan even_function flip_of_flip idempotent idle_cast idle_permute integer_less_itself
    integer_times_zero involution join_permutes neutral_operand one_outcome opposite_comparison
    rounded_integer swapped_extreme where_in_where where_not with_itself""".split()
)
