# shellcheck shell=bash
# Paths and helpers that every script in tools/ starts from.

set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
JOBS=${JOBS:-$(getconf _NPROCESSORS_ONLN)}

# PostgreSQL refuses to run as root, so root runs servers as this user.
SERVER_USER=nobody

# A suite of Debian that has PostgreSQL 18.
export POSTGRESQL_SUITE=forky

# A calling make's variables (PREFIX, PG_CONFIG, DESTDIR) must not reach
# PostgreSQL's makefiles, which also misbehave as a sub-make.
unset MAKEFLAGS MAKELEVEL MFLAGS DESTDIR VPATH

umask 022

# For the sanitize flavour.  PostgreSQL's programs leave their memory to exit(),
# and the build runs some of them.
export ASAN_OPTIONS=detect_leaks=0:verify_asan_link_order=0:abort_on_error=1:detect_stack_use_after_return=0
export UBSAN_OPTIONS=print_stacktrace=1:abort_on_error=1

say() {
	printf '==> %s\n' "$*" >&2
}

die() {
	printf 'pg_headway: %s\n' "$*" >&2
	exit 1
}

is_root() {
	[ "$(id -u)" = 0 ]
}

as_server_user() {
	if is_root; then
		setpriv --reuid="$SERVER_USER" --regid="$(id -g "$SERVER_USER")" \
			--clear-groups env USER="$SERVER_USER" LOGNAME="$SERVER_USER" "$@"
	else
		"$@"
	fi
}

# logged LOG WHAT COMMAND...: runs quietly, with a dot every ten seconds, and
# shows the end of the log if the command fails.
logged() {
	local log=$1 what=$2 ticker status=0
	shift 2
	printf '==> %s ' "$what" >&2
	(while sleep 10 2>/dev/null; do printf . >&2; done) >/dev/null &
	ticker=$!
	"$@" >"$log" 2>&1 || status=$?
	kill "$ticker"
	wait "$ticker" 2>/dev/null || true
	echo >&2
	if [ "$status" != 0 ]; then
		tail -n 40 "$log" >&2
		die "$what failed; the whole log is $log"
	fi
}

debian_mirror() {
	# shellcheck disable=SC2016  # apt expands these
	apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Created-By: Packages' | sed -n 1p
}

# apt_as_root ARGUMENT...: runs apt-get unattended, through sudo if need be.
apt_as_root() {
	local elevate=()
	is_root || elevate=(sudo)
	"${elevate[@]}" env DEBIAN_FRONTEND=noninteractive \
		apt-get -o DPkg::Lock::Timeout=300 -y --no-install-recommends "$@"
}

# private_apt DIRECTORY ARGUMENT...: runs apt-get on the repositories that
# DIRECTORY/parts lists, in DIRECTORY/downloads.  Its private state needs no
# root, and leaves the system's alone.
private_apt() {
	local scratch=$1
	shift
	mkdir -p "$scratch"/{lists/partial,cache/archives/partial,downloads}
	env -C "$scratch/downloads" apt-get -o Dir::Etc::SourceList=/dev/null \
		-o "Dir::Etc::SourceParts=$scratch/parts" -o "Dir::State::Lists=$scratch/lists" \
		-o "Dir::Cache=$scratch/cache" -o "APT::Sandbox::User=$(id -un)" "$@"
}

# apt_in_suite DIRECTORY deb|deb-src SUITE ARGUMENT...: private_apt for one of
# Debian's suites, from the mirror that this machine uses.
apt_in_suite() {
	local scratch=$1 type=$2 suite=$3 mirror
	shift 3
	command -v apt-get || return
	mirror=$(debian_mirror)
	if [ -z "$mirror" ] && is_root; then
		apt-get update
		mirror=$(debian_mirror)
	fi
	if [ -z "$mirror" ]; then
		echo "apt knows no Debian mirror; on Debian, run apt-get update"
		return 1
	fi
	mkdir -p "$scratch/parts"
	echo "$type [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" \
		>"$scratch/parts/debian.list"
	private_apt "$scratch" --error-on=any update && private_apt "$scratch" "$@"
}

die_of_patch() {
	die "core_hooks.patch does not apply to this PostgreSQL source; use the tested release (see tools/fetch.sh), or take the patch to this one with make carry"
}

# Keeps the build inside the checkout unless the servers' user cannot reach it
# there, or its path holds characters that PostgreSQL's makefiles cannot take.
default_build_dir() {
	local elsewhere
	if [[ $ROOT =~ ^[[:alnum:]_./+-]+$ ]] && as_server_user test -x "$ROOT"; then
		echo "$ROOT/build"
		return
	fi
	elsewhere=/var/tmp/pg_headway-$(id -u)-$(sha256sum <<<"$ROOT" | cut -c1-12)
	mkdir -p "$elsewhere"
	if [ -L "$elsewhere" ] || [ ! -O "$elsewhere" ]; then
		die "$elsewhere belongs to someone else; name another build directory with BUILD_DIR="
	fi
	echo "$elsewhere"
}

BUILD_DIR=${BUILD_DIR:-$(default_build_dir)}
mkdir -p "$BUILD_DIR/logs"
BUILD_DIR=$(cd "$BUILD_DIR" && pwd -P)
export BUILD_DIR JOBS

PRISTINE_TREE=$BUILD_DIR/pristine
PATCHED_TREE=$BUILD_DIR/postgres
export PRISTINE_TREE PATCHED_TREE
