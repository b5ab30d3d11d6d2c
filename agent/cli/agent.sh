#!/bin/sh
# The `agent` command. Python runs code from the folders that these variables name before any line of ours,
# and a sandboxed command may have written to one. So they are set aside here, and put back for commands.
for agent_variable in PYTHONPATH PYTHONHOME PYTHONUSERBASE PYTHONPLATLIBDIR PYTHONPYCACHEPREFIX; do
    eval "[ -z \"\${$agent_variable+set}\" ] || export AGENT_ASIDE_$agent_variable=\"\$$agent_variable\""
    unset "$agent_variable"
done
[ ! -L "$0" ] || exec "$(command -p readlink -f -- "$0")-main" "$@"
exec "$0-main" "$@"
