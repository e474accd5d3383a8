"""GGUF, the format of llama.cpp and Ollama: in and out."""
