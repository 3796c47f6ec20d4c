"""The engine that is a running vLLM or llama.cpp server, spoken to in token ids."""
