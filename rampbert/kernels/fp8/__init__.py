"""The operations of `run.precision=fp8`. Start with projection.py; model/fp8.py applies them to a model."""
