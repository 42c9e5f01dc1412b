"""Whether a rule is true. `verdict.py` has `check_rule`.

- `instances.py` makes small programs of a pattern, with `domains.py` for what each part may be.
  `skeletons.py` finds patterns for a rule that has none, and `samples.py` has whole programs.
- `search.py` runs both sides of a rewrite on `reference.py`, and `proof.py` gives them to a solver,
  through `theories.py`.
"""
