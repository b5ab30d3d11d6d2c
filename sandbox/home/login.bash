# BASH_ENV where commands have the user's own home. In a login shell the system's profile has just reset PATH.
if shopt -q login_shell && [ -n "${SANDBOX_PATH-}" ]; then PATH="$SANDBOX_PATH:$PATH"; fi
