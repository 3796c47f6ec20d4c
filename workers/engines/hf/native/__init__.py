"""Our own bfloat16 kernels for a CPU, in C. gcc builds them for the machine at load."""
