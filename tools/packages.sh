#!/usr/bin/env bash
# Installs the missing packages of the named groups.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

declare -A groups=(
	[build]="gcc make libc6-dev bison flex pkg-config perl patch bzip2 rsync
		ca-certificates curl libreadline-dev zlib1g-dev liblz4-dev libzstd-dev
		libssl-dev libicu-dev liburing-dev libipc-run-perl"
	[test]="libcmocka-dev lz4 zstd clang libclang-rt-dev spin libdbd-pg-perl
		libparallel-forkmanager-perl"
	[lint]="clang-tidy shellcheck libperl-critic-perl"
	[dist]="zip"
	[deb]="dpkg-dev libkrb5-dev libldap2-dev libpam0g-dev libxml2-dev libxslt1-dev
		libsystemd-dev uuid-dev tzdata"
	[full]="git zip unzip pgxnclient python3-venv python3-psycopg2 libxslt1.1"
	[failover]="libncurses-dev libcurl4-openssl-dev libjson-c-dev libselinux1-dev libxslt1-dev
		libpam0g-dev libkrb5-dev"
	[bench]="sysbench valgrind"
)

wanted=()
for group; do
	read -r -d '' -a packages <<<"${groups[$group]}" || true
	wanted+=("${packages[@]}")
done

if ! command -v apt-get >/dev/null; then
	say "No apt here; assuming the equivalents of: ${wanted[*]}"
	exit 0
fi

missing=()
for package in "${wanted[@]}"; do
	dpkg-query -W -f '${Status}\n' "$package" 2>/dev/null | grep -q 'ok installed' ||
		missing+=("$package")
done
[ "${#missing[@]}" -gt 0 ] || exit 0

elevate=()
if ! is_root; then
	if ! command -v sudo >/dev/null || ! { sudo -n true 2>/dev/null || sudo -v; }; then
		die "packages are missing; as root, run: apt-get install ${missing[*]}"
	fi
	elevate=(sudo)
fi

# One unreachable source fails the update, though the others may be enough.
say "Updating package lists"
"${elevate[@]}" apt-get update -qq >"$BUILD_DIR/logs/apt-update.log" 2>&1 || true
logged "$BUILD_DIR/logs/apt-install.log" "Installing ${missing[*]}" \
	"${elevate[@]}" env DEBIAN_FRONTEND=noninteractive \
	apt-get -o DPkg::Lock::Timeout=300 install -y --no-install-recommends "${missing[@]}"
