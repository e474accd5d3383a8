"""Ollama's model store and Modelfiles: in and out."""
