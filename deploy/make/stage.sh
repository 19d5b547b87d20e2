# shellcheck shell=bash
# What an installation holds, for `make install` and `make dist`.
# shellcheck source=deploy/make/steps.sh
. "$(dirname "${BASH_SOURCE[0]}")/steps.sh"

# version prints the release's tag, or else a number that grows with each commit.
version() {
  local tag
  if tag=$(git describe --tags --match 'v[0-9]*' 2>/dev/null); then
    echo "${tag#v}" | tr - +
  else
    echo "0.0.0+$(git rev-list --count HEAD 2>/dev/null || echo 0)"
  fi
}

# compile DIR PROGRAM... builds static programs that know their version, for GOOS and GOARCH.
compile() {
  local name flags
  flags="-s -w -X main.version=$VERSION -X aenv/server.builtRelease=$VERSION -X aenv/server.builtCommit=$(git rev-parse HEAD 2>/dev/null || true)"
  for name in "${@:2}"; do
    if [[ $name == aenv-guest ]]; then # without a version, so that a release changes it only with its source
      CGO_ENABLED=0 go build -ldflags='-s -w' -o "$1/" ./cmd/aenv-guest
    elif [[ $name == aenv-server && -n ${P2P:-} ]]; then
      # The C library warns of name look-ups in a static program, of which only a relay's is one.
      (need_iroh release && go build -ldflags="$flags -extldflags=-static" -o "$1/" ./cmd/aenv-server)
    else
      go build -ldflags="$flags" -o "$1/" "./cmd/$name"
    fi
  done
}

# stage DIR fills a directory with all that goes under a prefix.
stage() {
  compile "$1/bin" aenv aenv-repo
  compile "$1/lib/aenv" aenv-server aenv-guest
  ln -sf ../lib/aenv/aenv-server "$1/bin/aenv-server"
  install -D deploy/install.sh "$1/bin/aenv-install"
  install -Dt "$1/lib/aenv/deploy" deploy/{lib,assets,base-image,firecracker,prepare}.sh
  install -Dm644 -t "$1/lib/systemd/system" deploy/systemd/*
  install -Dm644 -t "$1/share/aenv" test/sdk/demo.py
  install -Dm644 -t "$1/share/doc/aenv" README.md ARCHITECTURE.md
  find docs -type f -exec install -Dm644 {} "$1/share/doc/aenv/{}" \;
}

umask 022
need_go
VERSION=${VERSION:-$(version)}
[[ $VERSION =~ ^[0-9][0-9A-Za-z.+~]*$ ]] || die "VERSION must begin with a digit, and have only letters, digits, '.', '+' and '~'"
work=$(mktemp -d -p /var/tmp aenv-stage.XXXXXX)
trap 'rm -rf "$work"' EXIT
