"""The benchmarks behind `bench/run`: one module for each table that it prints."""
