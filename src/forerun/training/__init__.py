"""`forerun train`: makes draft heads for a model. `run.py` is the place to start reading."""
