# shellcheck shell=bash disable=SC2154 # test-ship.sh sets work
# The checks of the packages, `make install` and `make cluster`.

# bootstrap PACKAGES DIR makes a minimal system of this host's release.
bootstrap() {
  need_packages mmdebstrap
  say "bootstrapping a system"
  # shellcheck source=/dev/null
  mmdebstrap --quiet --variant=apt --include="$1" "$(. /etc/os-release && echo "$VERSION_CODENAME")" "$2"
}

need_dist() {
  [[ -n ${HAS_DIST:-} ]] || ARCHES=amd64 deploy/make/dist.sh >/dev/null
  HAS_DIST=1
}

# in_system SCRIPT boots a new system under systemd, with /opt/in from $work/in, and
# runs a function of inside.sh there. It has no network, so its packages are installed beforehand.
in_system() {
  local packages=systemd,systemd-sysv,dbus,ca-certificates,curl,fuse3,qemu-system-x86,python3,procps
  need_packages systemd-container
  ensure "$TOOLS/system" "$(distro) $packages" bootstrap "$packages"
  cp -a "$TOOLS/system" "$work/system"
  cp test/ship/inside.sh "$work/in"
  printf '%s\n' '[Unit]' 'After=multi-user.target' 'SuccessAction=poweroff' 'FailureAction=poweroff' '[Service]' 'Type=oneshot' \
    "Environment=PYTHON=$PYTHON" "ExecStart=/opt/in/inside.sh $1" 'StandardOutput=append:/opt/in/log' \
    >"$work/system/etc/systemd/system/check.service"
  timeout 20m systemd-nspawn -q --boot --register=no --keep-unit --console=passive --private-network --capability=all -D "$work/system" \
    --bind="$work/in:/opt/in" --bind-ro="$ASSETS:/var/cache/aenv/guest" --bind-ro="$TOOLS/venv" --bind=/dev/fuse --bind=/dev/net/tun \
    -- systemd.wants=check.service </dev/null &>"$work/console" || tail -n20 "$work/console"
  cat "$work/in/log"
  [[ -e $work/in/passed ]] || die "FAILED: $1"
  rm -rf "$work/system" "$work/in"
}

check_deb() {
  need_dist
  install -Dt "$work/in" dist/install.sh dist/*_amd64.deb
  in_system from_deb
}

check_tarball() {
  need_dist
  install -Dt "$work/in" dist/install.sh dist/*-linux-amd64.tar.gz
  in_system from_tarball
}

check_clone() {
  git clone -q "file://$ROOT" "$work/clone"
  make -sC "$work/clone" install P2P= DESTDIR="$work/in"
  rm -rf "$work/clone"
  in_system from_clone
}

check_cluster() {
  need_s3
  AENV_HOME=$work/cluster PYTHON=$PYTHON deploy/isolate.sh --offline test/ship/inside.sh from_make_cluster
}
