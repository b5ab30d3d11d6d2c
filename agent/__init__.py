"""The loop and the front ends."""


def version() -> str:
    from importlib import metadata

    try:
        return metadata.version("agent")
    except metadata.PackageNotFoundError:  # run from a checkout
        return "unreleased"
