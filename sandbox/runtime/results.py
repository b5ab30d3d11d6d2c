"""What `run` returns or raises, as `subprocess.run` would."""

from typing import Any

from sandbox.values import Result


def outcome(result: Result, timeout: float | None, check: bool, text: bool) -> Result:
    """A result with no exit code is one that timed out."""
    if text:
        out, err = (output.decode(errors="replace") for output in (result.stdout, result.stderr))
        result = result._replace(stdout=out, stderr=err)
    if result.returncode is None or (check and result.returncode):
        raise _failure(result, timeout)
    return result


def _failure(result: Result, timeout: float | None) -> Exception:
    """As `subprocess` raises it, with the denials attached."""
    from subprocess import CalledProcessError, TimeoutExpired

    error: Any
    if result.returncode is None:
        error = TimeoutExpired(result.args, timeout or 0, result.stdout, result.stderr)
    else:
        error = CalledProcessError(result.returncode, result.args, result.stdout, result.stderr)
    error.denials = result.denials
    return error  # type: ignore[no-any-return]
