# shellcheck shell=bash
# Sourced by the other scripts: where the checkout and the cached tools are, and how tools are fetched.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
tools=${MIGRATE_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/etcd-migrate}
export root MIGRATE_TOOLS=$tools PATH=$tools/bin:$PATH
mkdir -p "$tools/bin"

say() { printf '%s\n' "$*" >&2; }
die() { say "error: $*"; exit 1; }
have() { command -v "$1" >/dev/null; }

# by_arch X86_NAME ARM_NAME: what a download site calls this machine.
by_arch() {
  case $(uname -m) in
    x86_64) echo "$1" ;;
    aarch64) echo "$2" ;;
    *) die "no downloads are known for $(uname -m)" ;;
  esac
}

# conda_env NAME SPEC...: prints the prefix of a cached conda-forge environment, creating it if needed.
conda_env() {
  local prefix=$tools/conda/$1
  shift
  if [[ ! -e $prefix/.complete ]]; then
    say "installing $* from conda-forge"
    rm -rf "$prefix"
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2 || return
    touch "$prefix/.complete"
  fi
  echo "$prefix"
}

# apt_install PACKAGE...: fails where apt is missing or needs a password.
apt_install() {
  have apt-get && [[ $(id -u) == 0 ]] &&
    apt-get update -qq >&2 && DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes "$@" >&2
}

# The etcd-client crate runs protoc while it builds.
need_protoc() {
  have protoc && return
  apt_install protobuf-compiler && return
  local prefix version=29.3
  if have micromamba; then
    prefix=$(conda_env protoc libprotobuf)
  else
    prefix=$tools/protoc
    curl --fail --silent --show-error --location --output "$prefix.zip" \
      "https://github.com/protocolbuffers/protobuf/releases/download/v$version/protoc-$version-linux-$(by_arch x86_64 aarch_64).zip"
    unzip -q -o "$prefix.zip" -d "$prefix"
  fi
  ln -sf "$prefix/bin/protoc" "$tools/bin/protoc"
}

# unpack ARCHIVE [TAR_FLAG...]: a fixture, named from the checkout's root, into the current folder.
unpack() {
  have zstd || apt_install zstd || { have micromamba && PATH=$PATH:$(conda_env zstd zstd)/bin; } || die "install zstd"
  tar --extract --zstd --no-same-owner --file "$root/$1" "${@:2}"
}
