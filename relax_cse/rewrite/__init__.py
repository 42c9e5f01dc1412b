"""The rewriting engine. Read it in this order:

1. `rule.py`: what a pattern rule is, and what a step is.
2. `driver.py`: `Matcher` tries the pattern rules on each binding of a function.
3. `replacement.py`: `Replacer` checks what a pattern rule returns, and commits or refuses it.
4. `recipe.py`: `Recipe` repeats a list of rules until nothing changes, and makes a TVM pass.

The rest serve those four:

- `graph.py`: what a rule may ask. `context.py` notes what it has seen, and `conditions.py` what
  the branches around it imply.
- `proposal.py`: a rule's result, as typed nodes. `draft.py`: the function with its edits so far.
- `rewriter.py`: the edits of one sweep, and the count of rewrites.
- `decisions.py`: the record of each rewrite and refusal.
"""
