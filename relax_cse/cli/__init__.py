"""The commands of `relax-cse`, which `relax_cse_launch` starts."""
