"""Reads a model from GGUF files, the format of llama.cpp, without reading its weights."""
