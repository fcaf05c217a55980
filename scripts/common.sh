# shellcheck shell=bash
# What the scripts share: installing what is missing, and saying so first.

say() { printf '%s\n' "$*" >&2; }
has() { command -v "$1" >/dev/null; }

as_root() {
  if [[ $EUID == 0 ]]; then "$@"; else sudo "$@"; fi
}

# install_package DEBIAN_PACKAGE HOMEBREW_FORMULA
install_package() {
  if has apt-get; then
    say "Installing $1 with apt-get."
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$1"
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

# What the tests need beside RabbitMQ. Debian's chromium-driver brings Chromium with it.
need_test_tools() {
  need_python
  has ps || install_package procps procps
  has npm || install_package npm node
  has chromedriver || install_package chromium-driver chromedriver
  has promtool || { install_package prometheus prometheus && turn_off_service prometheus; }
}
