#!/bin/sh
# Usage: current_nats.sh FILE
# Puts a current nats-server at FILE, for the broker tests. Debian's stable release has an old one, so there it is
# unpacked from the unstable suite of the machine's own mirror. Nothing is installed, and apt's settings are not changed.
set -eu
target=$1
mkdir -p "$(dirname "$target")"

if nats-server --version | grep -Eq 'v(2\.(1[2-9]|[2-9][0-9])|[3-9])'; then
    ln -sf "$(command -v nats-server)" "$target"
    exit
fi
debian_mirror() {
    apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 2>/dev/null | head -n 1
}
[ -n "$(debian_mirror)" ] || apt-get update -qq || true
if [ -z "$(debian_mirror)" ]; then
    echo "The tests need nats-server 2.12 or later as well. Put one at $target, then run this again." >&2
    exit 1
fi

echo "Unpacking a current nats-server from Debian's unstable suite into $target."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
mkdir -p "$work/lists/partial"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $(debian_mirror) unstable main" > "$work/sources.list"
unstable() {
    apt-get -qq -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=- -o Dir::State::Lists="$work/lists" \
        -o Dir::Cache="$work" -o Acquire::Languages=none -o APT::Sandbox::User="$(id -un)" "$@"
}
unstable update
(cd "$work" && unstable download nats-server && dpkg-deb -x nats-server_*.deb unpacked)
program=$(find "$work/unpacked" -type f -name nats-server -path '*bin/*')
"$program" --version
cp "$program" "$target.$$"
mv "$target.$$" "$target"
