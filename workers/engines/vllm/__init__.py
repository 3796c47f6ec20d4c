"""vLLM, in this process, behind the same contract as every engine."""
