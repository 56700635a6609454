#!/usr/bin/env bash
# Installs the missing packages of the named groups.  An option of PostgreSQL's
# configure names the group that it needs, if any.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

declare -A groups=(
	[build]="gcc make libc6-dev bison flex pkg-config perl git bzip2 rsync
		ca-certificates curl libreadline-dev zlib1g-dev liblz4-dev libzstd-dev
		libssl-dev libicu-dev liburing-dev libipc-run-perl"
	[test]="libcmocka-dev lz4 zstd clang libclang-rt-dev spin libdbd-pg-perl
		libparallel-forkmanager-perl valgrind"
	[lint]="clang-tidy shellcheck libperl-critic-perl"
	[dist]="zip"
	[deb]="dpkg-dev patch rsync"
	[debootstrap]="debootstrap rsync buildah"
	[full]="patch zip unzip pgxnclient python3-venv python3-psycopg2 libxslt1.1 libxml2-dev"
	[failover]="libncurses-dev libcurl4-openssl-dev libjson-c-dev libselinux1-dev libxslt1-dev
		libpam0g-dev libkrb5-dev"
	[java]="maven default-jdk-headless"
	[bench]="sysbench valgrind"

	[--enable-dtrace]="systemtap-sdt-dev"
	[--enable-nls]="gettext"
	[--with-gssapi]="libkrb5-dev"
	[--with-ldap]="libldap2-dev"
	[--with-libcurl]="libcurl4-openssl-dev"
	[--with-libnuma]="libnuma-dev"
	[--with-libxml]="libxml2-dev"
	[--with-libxslt]="libxslt1-dev"
	[--with-llvm]="clang g++ llvm-dev"
	[--with-pam]="libpam0g-dev"
	[--with-perl]="libperl-dev"
	[--with-python]="python3-dev"
	[--with-selinux]="libselinux1-dev"
	[--with-systemd]="libsystemd-dev"
	[--with-tcl]="tcl-dev"
	[--with-uuid=e2fs]="uuid-dev"
	[--with-uuid=ossp]="libossp-uuid-dev"
)

wanted=()
for group; do
	read -r -d '' -a packages <<<"${groups[$group]:-}" || true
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

if ! is_root && { ! command -v sudo >/dev/null || ! { sudo -n true 2>/dev/null || sudo -v; }; }; then
	die "packages are missing; as root, run: apt-get install ${missing[*]}"
fi

# One unreachable source fails the update, though the others may be enough.
say "Updating package lists"
apt_as_root update -qq >"$BUILD_DIR/logs/apt-update.log" 2>&1 || true
logged "$BUILD_DIR/logs/apt-install.log" "Installing ${missing[*]}" apt_as_root install "${missing[@]}"
