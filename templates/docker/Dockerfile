# A sandbox in which Docker is running. See docs/guides/docker.md.
FROM base

# A line of sources.list, to use in place of the distribution's.
ARG APT_SOURCE
RUN <<EOF
set -e
if [ -n "$APT_SOURCE" ]; then
  echo "$APT_SOURCE" >/tmp/sources.list
  from="-o Dir::Etc::SourceList=/tmp/sources.list -o Dir::Etc::SourceParts=/dev/null"
fi
apt-get $from update
# Later releases have the client and the Compose plug-in in packages of their own.
DEBIAN_FRONTEND=noninteractive apt-get $from install --yes --no-install-recommends docker.io '~n^docker-cli$|~n^docker-compose$|~n^docker-compose-v2$'
usermod --append --groups docker user
rm -rf /tmp/sources.list /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
EOF

COPY --chmod=755 with-docker /usr/local/bin/
ENTRYPOINT ["with-docker"]
CMD ["sleep", "infinity"]
HEALTHCHECK CMD docker version
