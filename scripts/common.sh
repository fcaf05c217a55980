# shellcheck shell=bash
# What the scripts share: installing what is missing, and saying so first.

say() { printf '%s\n' "$*" >&2; }
has() { command -v "$1" >/dev/null; }

as_root() {
  if [[ $EUID == 0 ]]; then "$@"; else sudo "$@"; fi
}

# install_package DEBIAN_PACKAGES HOMEBREW_FORMULA
install_package() {
  if has apt-get; then
    say "Installing $1 with apt-get."
    [[ -n ${has_package_lists:-} ]] || as_root apt-get update -qq
    has_package_lists=yes
    # shellcheck disable=SC2086
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $1
  elif has brew; then
    say "Installing $2 with Homebrew."
    brew install "$2"
  else
    say "error: $1 is missing, and there is neither apt-get nor Homebrew. Install it, and run this again."
    exit 1
  fi >&2
}

# Debian starts a server as it installs it.
turn_off_service() {
  if has apt-get && [[ -d /run/systemd/system ]]; then
    say "Turning off the service $1, which the package started and no test needs."
    as_root systemctl disable --now "$1" >&2
  fi
}

# Rust links with the system's C compiler.
need_compiler() {
  has cargo || { say "error: cargo is missing. Install Rust with rustup, and run this again."; exit 1; }
  has cc || install_package build-essential gcc
}

need_python() {
  python3 -c 'import ensurepip, venv' 2>/dev/null || install_package python3-venv python
}

# Debian and Homebrew keep the server's programs off PATH.
add_postgres_to_path() {
  for programs in /usr/lib/postgresql/*/bin {/opt/homebrew,/usr/local}/opt/postgresql*/bin; do
    [[ ! -d $programs ]] || PATH=$programs:$PATH
  done
}

# What the tests need beside RabbitMQ. Debian's chromium-driver brings Chromium with it.
need_test_tools() {
  need_python
  has ps || install_package procps procps
  has npm || install_package npm node
  has chromedriver || install_package chromium-driver chromedriver
  has promtool || { install_package prometheus prometheus && turn_off_service prometheus; }
  (add_postgres_to_path && has initdb) || { install_package postgresql postgresql@17 && turn_off_service postgresql; }
  php -r 'exit(+!extension_loaded("pdo_pgsql"));' 2>/dev/null || install_package 'php-cli php-pgsql' php
  has kubectl || install_package kubernetes-client kubernetes-cli
  has systemd-analyze || [[ $OSTYPE != linux* ]] || install_package systemd systemd
}
