"""The table of facts about ops, and the reasons that follow from it."""
