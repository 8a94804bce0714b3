"""The encoder, and its conversion to and from transformers."""
