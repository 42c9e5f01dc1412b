"""Speed, as ratios to TVM's own pass in the same process. See docs/benchmarks.md."""
