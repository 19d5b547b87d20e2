# shellcheck shell=bash
# Turns a freshly bootstrapped tree into the `base` image. It runs inside the
# tree, as the last step of assets.sh; never run it on a host.
set -euo pipefail
shopt -s nullglob
umask 022
[[ $0 == /tmp/base-image.sh ]]

# Every command is a login shell, so logging in must start no process.
cat >/etc/profile <<'PROFILE'
export PATH
for script in /etc/profile.d/*.sh; do
  [ -r "$script" ] && . "$script"
done
unset script
if [ -n "${BASH-}" ] && [ -n "${PS1-}" ]; then
  . /etc/bash.bashrc
fi
PROFILE
rm -f /etc/profile.d/* /etc/skel/.bash_logout
cp /etc/skel/.profile /root/.profile

useradd --uid 1000 --user-group --groups sudo --create-home --shell /bin/bash user
chmod 755 /home/user
printf '%s\n' 'Defaults !fqdn' 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
mkdir /code
chmod -R a+rwX /code /usr/local

# As on E2B, `pip install` needs neither a virtual environment nor root.
printf '%s\n' '[global]' 'break-system-packages = true' >/etc/pip.conf

# Nothing of the host remains: apt gets the default sources that it ships with.
rm -f /etc/apt/sources.list /etc/apt/sources.list.d/* /etc/apt/apt.conf.d/99mmdebstrap /etc/resolv.conf /etc/hostname
for sources in /usr/share/doc/apt/examples/*{.sources,sources.list}; do
  [[ ! -e $sources ]] || mv "$sources" /etc/apt/sources.list.d/
done
touch /etc/resolv.conf
echo sandbox >/etc/hostname
printf '%s\n' '127.0.0.1 localhost sandbox' '::1 localhost ip6-localhost ip6-loopback' >/etc/hosts
rm /tmp/base-image.sh
