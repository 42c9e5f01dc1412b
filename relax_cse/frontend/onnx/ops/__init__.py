"""The converters, a topic a file. An op that has none runs the function that ONNX defines it by."""

from relax_cse.frontend.onnx.ops import (  # noqa: F401
    arithmetic,
    attention,
    blocks,
    control,
    indexing,
    layers,
    layout,
    microsoft,
    qlinear,
    quantisation,
    recurrent,
    resize,
    sampling,
    windows,
)
