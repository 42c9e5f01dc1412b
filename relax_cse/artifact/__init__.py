"""What a build stores: a library's description, and its weights."""
