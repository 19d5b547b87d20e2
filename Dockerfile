# One image for a node, a gateway and a scheduler; see docs/guides/node.md.
ARG BASE=debian:12

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates make
COPY . /src
# An empty P2P leaves it out, and needs no Rust.
ARG P2P=1
ARG VERSION=0.0.0
RUN make -C /src install DESTDIR=/out

FROM ${BASE}
COPY deploy/lib.sh deploy/assets.sh deploy/base-image.sh deploy/firecracker.sh deploy/prepare.sh /usr/local/lib/aenv/deploy/
ARG AENV_FIRECRACKER_URL
RUN apt-get update && apt-get install -y --no-install-recommends tini \
 && /usr/local/lib/aenv/deploy/prepare.sh host \
 && /usr/local/lib/aenv/deploy/firecracker.sh /usr/local/bin \
 && apt-get purge -y --autoremove mmdebstrap && apt-get clean && rm -rf /var/lib/apt/lists/*
COPY --from=build /out/ /
COPY deploy/entrypoint.sh /usr/local/lib/aenv/deploy/
ENV AENV_LISTEN=0.0.0.0:8000
VOLUME /var/lib/aenv
# A node's API and proxy, a gateway's, and a scheduler with its etcd.
EXPOSE 8000 18000 8080 18080 9090 9091
ENTRYPOINT ["tini", "--", "/usr/local/lib/aenv/deploy/entrypoint.sh"]
