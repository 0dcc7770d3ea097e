"""What `spectre simulate` reads, the studies that it runs, and their tables."""
