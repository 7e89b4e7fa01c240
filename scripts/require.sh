#!/bin/sh
# Usage: require.sh PROGRAM...
# Installs each program that is not on PATH with the system's package manager, and says what it runs.
set -eu

run() {
    if [ "$(id -u)" != 0 ] && [ "$1" != brew ]; then
        set -- sudo "$@"
    fi
    echo "  $*"
    "$@"
}

has() {
    command -v "$1" >/dev/null 2>&1 && return
    # Debian keeps PostgreSQL's server off PATH, and the tests look for it there.
    [ "$1" = postgres ] && ls /usr/lib/postgresql/*/bin/postgres >/dev/null 2>&1
}

package() {
    if [ "$1" = dot ]; then
        echo graphviz
    elif [ "$1" = node ]; then
        echo nodejs
    elif [ "$1" = redis-server ] && ! has apt-get; then
        echo redis
    elif [ "$1" != postgres ]; then
        echo "$1"
    elif has dnf && ! has apt-get; then
        echo postgresql-server
    else
        echo postgresql
    fi
}

install() {
    if has apt-get; then
        # One stale source must not stop an install that the others can serve.
        run apt-get update -qq || true
        run env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$1"
    elif has brew; then
        run brew install "$1"
    elif has dnf; then
        run dnf install -y "$1"
    elif has pacman; then
        run pacman -S --needed --noconfirm "$1"
    elif has apk; then
        run apk add "$1"
    else
        echo "None of apt-get, brew, dnf, pacman and apk is here." >&2
        return 1
    fi
}

for program in "$@"; do
    if ! has "$program"; then
        echo "$program is not on PATH; installing it with the system's package manager."
        if ! install "$(package "$program")" || ! has "$program"; then
            echo "Could not install $program. Put it on PATH yourself, then run this again." >&2
            exit 1
        fi
    fi
done
