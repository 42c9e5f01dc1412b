"""Reading TVM nodes into a flat graph, walking it by scope, and writing it back."""
