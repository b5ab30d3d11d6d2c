"""Keys that a Codex config.toml may have and ours lacks, and that are safe to ignore.

A key is listed only if it guards nothing here. `permissions`, `profile`, `tools`, `forced_login_method` and
the addresses of services are not listed: to ignore one could run with more rights, or send data elsewhere.
"""

from typing import Any

_TOP = {
    # how the model behaves
    *("personality", "service_tier", "review_model", "compact_prompt", "instructions", "oss_provider"),
    *("model_verbosity", "model_catalog_json", "model_max_output_tokens", "plan_mode_reasoning_effort"),
    *(
        "model_supports_reasoning_summaries",
        "model_auto_compact_token_limit_scope",
        "tool_output_token_limit",
    ),
    *("include_apps_instructions", "include_environment_context", "include_permissions_instructions"),
    *("include_collaboration_mode_instructions", "experimental_compact_prompt_file"),
    # the screen
    *("tui", "desktop", "notice", "notify", "file_opener", "disable_paste_burst", "hide_agent_reasoning"),
    *("show_raw_agent_reasoning", "suppress_unstable_features_warning", "windows_wsl_setup_acknowledged"),
    # features that we lack
    *("features", "agents", "memories", "skills", "plugins", "marketplaces", "apps", "tool_suggest", "audio"),
    *("realtime", "windows", "ghost_snapshot", "approvals_reviewer", "auto_review", "project_root_markers"),
    *(
        "experimental_use_unified_exec_tool",
        "experimental_use_rmcp_client",
        "background_terminal_max_timeout",
    ),
    # its own records and reports. A project's trust here comes only from `agent trust`
    *("projects", "log_dir", "sqlite", "sqlite_home", "debug", "analytics", "feedback", "otel", "history"),
    *("check_for_update_on_startup", "cli_auth_credentials_store", "mcp_oauth_credentials_store"),
    *("mcp_oauth_callback_port", "mcp_oauth_callback_url", "preferred_auth_method"),
}
# In each table of these tables.
_NESTED = {
    "profiles": _TOP,
    "model_providers": {
        *("env_key_instructions", "supports_websockets", "websocket_connect_timeout_ms"),
        "requires_openai_auth",  # OpenAI's own address gets the sign-in anyway, and no other may
    },
    "mcp_servers": {"startup_timeout_ms", "supports_parallel_tool_calls"},
}


def drop_unused(values: dict[str, Any]) -> list[str]:
    """Removes those keys from a parsed file, and returns their dotted names."""
    tables = [("", values, _TOP)]
    for key, unused in _NESTED.items():
        if isinstance(named := values.get(key), dict):
            tables += [(f"{key}.{name}.", t, unused) for name, t in named.items() if isinstance(t, dict)]
    dropped = []
    for prefix, table, unused in tables:
        for key in sorted(table.keys() & unused):
            del table[key]
            dropped.append(prefix + key)
    return dropped
