"""Describes a model to Codex CLI, which reads a catalog of its own shape from `/v1/models`."""

from typing import Any

from corral.gateway.fleet.pool import Pool

# Codex has no instructions of its own for a model that a catalog lists, so the catalog brings them.
_INSTRUCTIONS = """\
You are a coding agent that works in the user's terminal, in their project's folder.

- Keep working until the task is done. Look at the code before you change it, and never guess what \
a file holds or a command prints.
- Run commands with exec_command. Search with rg.
- Edit files with apply_patch. Give paths relative to the folder, and a few unchanged lines around \
each change.
- Follow the project's style, and any AGENTS.md in the folders that you work in or above them. The \
user's own words come first.
- Change only what the task needs. Do not undo the user's changes, and do not commit or run a \
destructive command unless they ask for it.
- Run the project's tests for what you changed, if you can.
- End with a short account of what you did, and of anything that failed or that you did not check.\
"""
_EFFORTS = {
    "low": "Thinks briefly",
    "medium": "Thinks for a while",
    "high": "Thinks for as long as it needs",
}


def catalog_entry(pool: Pool, modalities: list[str]) -> dict[str, Any]:
    """Return what Codex needs to know of a chat model."""
    thinks = pool.model.builder(with_tools=True).can_think
    return {
        "slug": pool.name,
        "display_name": pool.name,
        "context_window": pool.context_length,
        "max_context_window": pool.context_length,
        # Codex's own limit of nine tenths leaves a small context no room for a patch.
        "auto_compact_token_limit": max(pool.context_length * 2 // 3, pool.context_length - 32_768),
        "input_modalities": modalities,
        "supported_reasoning_levels": [
            {"effort": effort, "description": about} for effort, about in _EFFORTS.items() if thinks
        ],
        "base_instructions": _INSTRUCTIONS,
        "apply_patch_tool_type": "freeform",
        "shell_type": "unified_exec",
        # How much of a command's output Codex keeps: what it keeps for a model unknown to it.
        "truncation_policy": {"mode": "bytes", "limit": 10_000},
        "visibility": "list",
        "priority": 0,
        "supported_in_api": True,
        "support_verbosity": False,
        "experimental_supported_tools": [],
    }
