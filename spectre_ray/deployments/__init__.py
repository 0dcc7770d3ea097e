"""The Ray Serve glue. No other package imports Ray."""
