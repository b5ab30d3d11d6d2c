# The agent itself, for CI runners and pods. It needs no root, no capability and no user namespace.
# From the checkout's root: docker build --file containers/runner.Dockerfile --tag agent-runner .
ARG BASE=debian:bookworm-slim
FROM ${BASE} AS system

ARG PACKAGES="ca-certificates curl git libseccomp2 python3 python3-venv ripgrep"
RUN dpkg --status ${PACKAGES} >/dev/null 2>&1 || { \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends ${PACKAGES} \
        && rm -rf /var/lib/apt/lists/*; }

FROM system AS build
# To build with no network, put the dependencies' wheels in wheels/ and pass PIP_NO_INDEX=1.
ARG PIP_NO_INDEX=0
COPY . /source
RUN python3 -m venv /opt/agent && /opt/agent/bin/pip install --no-cache-dir --find-links /source/wheels \
        --constraint /source/constraints.txt /source

FROM system
# Owned by root, so that nothing the agent's user runs can change the agent.
COPY --from=build /opt/agent /opt/agent
RUN ln -s /opt/agent/bin/agent /usr/local/bin/agent && useradd --uid 1000 --create-home agent
# A number, because Kubernetes cannot check a name against runAsNonRoot.
USER 1000:1000
WORKDIR /home/agent
CMD ["agent", "--help"]
