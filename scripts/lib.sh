# Shared by the scripts beside this file.

lab=${PROLE_LAB:-${XDG_CACHE_HOME:-$HOME/.cache}/prole-lab}
PATH=$PATH:/usr/sbin:/sbin

say() { echo "$*" >&2; }
die() { say "$*"; exit 1; }
have() { command -v "$1" >/dev/null; }

as_root() {
	if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# absent prints those of the Debian packages that are not installed.
absent() {
	for package; do
		[ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || echo "$package"
	done
}

apt_get() {
	as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o Dpkg::Use-Pty=0 "$@"
}

# A source that has nothing to do with us may be unreachable, so only a failed install is an error.
apt_update() {
	[ -n "${updated:-}" ] || apt_get update 2>/dev/null || true
	updated=1
}

apt_install() {
	have apt-get || die "This system has no apt. Install these, or what your distribution calls them: $*"
	wanted=$(absent "$@")
	[ -n "$wanted" ] || return 0
	say "Installing" $wanted
	apt_update
	apt_get install -y --no-install-recommends $wanted >/dev/null
}
