"""The OpenAI-compatible HTTP surface. It knows the fleet only through `backend.Backend`."""
