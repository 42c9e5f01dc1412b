"""The converters, a topic a file. An op that has none is decomposed by torch."""

from relax_cse.frontend.torch.ops import (  # noqa: F401
    arithmetic,
    control,
    indexing,
    layers,
    layout,
    reductions,
    resize,
    windows,
)
