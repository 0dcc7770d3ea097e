"""`python -m spectre_ray.trial`: a first contact with a GPU that needs no Ray and no weights."""
