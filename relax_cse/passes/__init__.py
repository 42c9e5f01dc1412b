"""The passes. Start at `cse.py`.

- `cse.py`: the drop-in CSE pass. `lookalikes.py` adds to the reasons that it reports.
- `share_work.py`: CSE that weighs each merge, and uses `hoisting.py` to move work out of branches.
- `patterns.py`: the passes that are lists of rules, from `relax_cse.rules` and `steps/`.
- `dead_code.py`, `definitions.py`, `fusion.py`, `lifting.py` and `folding.py`: one pass each.
  `evaluation.py` computes constants for the last.
"""
