"""The benchmarks of docs/performance.md. `scripts/benchmark` runs them."""
