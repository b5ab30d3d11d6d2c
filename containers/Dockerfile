# The default image of the `docker` backend. Commands see this image's programs, not the host's.
# Any image with python3 (3.11 or later) and bash can take its place: see docs/containers.md.
ARG BASE=debian:bookworm-slim
FROM ${BASE}

ARG PACKAGES="ca-certificates curl g++ gcc git libc6-dev libseccomp2 make nodejs patch procps python3 python3-pip python3-venv ripgrep xz-utils"
# A base that has these builds with no network. npm is not asked of it, as it brings 300 packages along.
RUN dpkg --status ${PACKAGES} >/dev/null 2>&1 || { \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends ${PACKAGES} npm \
        && rm -rf /var/lib/apt/lists/*; }
