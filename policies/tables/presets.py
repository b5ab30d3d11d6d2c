"""The hosts of the usual registries and forges, with the requests besides GET and HEAD that only read."""

_FETCH = ("POST /*/*/git-upload-pack",)  # git sends what it wants in a POST

PRESETS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "npm": (
        ("registry.npmjs.org", "registry.yarnpkg.com", "repo.yarnpkg.com"),
        ("POST /-/npm/v1/security/advisories/bulk", "POST /-/npm/v1/security/audits/quick"),  # `npm audit`
    ),
    "pypi": (("pypi.org", "files.pythonhosted.org"), ()),
    "conda": (("conda.anaconda.org", "repo.anaconda.com"), ()),
    "crates": (("index.crates.io", "static.crates.io", "crates.io"), ()),
    "go": (("proxy.golang.org", "sum.golang.org"), ()),
    "maven": (
        (
            *("repo.maven.apache.org", "repo1.maven.org"),
            *("plugins.gradle.org", "plugins-artifacts.gradle.org", "services.gradle.org"),
        ),
        (),
    ),
    "rubygems": (("rubygems.org", "index.rubygems.org"), ()),
    "nuget": (("api.nuget.org",), ()),
    "github": (
        (
            *("github.com", "api.github.com", "codeload.github.com", "raw.githubusercontent.com"),
            *("objects.githubusercontent.com", "release-assets.githubusercontent.com"),
        ),
        _FETCH,
    ),
    "gitlab": (("gitlab.com",), ("POST /**/*.git/git-upload-pack",)),  # groups nest
    "bitbucket": (("bitbucket.org",), _FETCH),
}
