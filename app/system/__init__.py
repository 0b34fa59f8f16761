"""The process and its machine: threads, memory, device streams and the stopwatch."""
