"""What equals what, a topic to a file. None of these checks scope, writes or outputs."""
