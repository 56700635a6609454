#!/usr/bin/env bash
# Prints the path of a checked source tarball: fetch.sh postgresql|pgtap|pg-auto-failover|pg-failover-slots|repmgr|wal2json
#
# Tried in order: the file named by the variable below, such as PG_TARBALL; the
# pinned release, from Debian or from its makers; Debian's other release.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

case ${1:-} in
postgresql)
	variable=PG_TARBALL package=postgresql-18 suite=$POSTGRESQL_SUITE version=18.6
	sha256=555610c24d53e4316da5b7d3fc25c279d96856d5e0e23ee308c328c5fa881d9f
	url=https://ftp.postgresql.org/pub/source/v$version/postgresql-$version.tar.bz2
	;;
pgtap)
	variable=PGTAP_TARBALL package=pgtap suite=trixie version=1.3.3
	sha256=325ea79d0d2515bce96bce43f6823dcd3effbd6c54cb2a4d6c2384fffa3a14c7
	url=https://github.com/theory/pgtap/archive/refs/tags/v$version.tar.gz
	;;
pg-auto-failover)
	variable=PG_AUTO_FAILOVER_TARBALL package=pg-auto-failover suite=trixie version=2.2
	sha256=0f4018564e620592fcfb43d52ea2bc3ccba33bd824352fa9c7e55eb2ba0a4f6c
	url=https://github.com/hapostgres/pg_auto_failover/archive/refs/tags/v$version.tar.gz
	;;
pg-failover-slots)
	variable=PG_FAILOVER_SLOTS_TARBALL package=pg-failover-slots suite=trixie version=1.1.0
	sha256=e0ab5b794f35d8aea863ed8399a5978aff0641a0ab60779f28553e80b0e0e968
	url= # taken only from Debian
	;;
repmgr)
	variable=REPMGR_TARBALL package=repmgr suite=trixie version=5.5.0+debpgdg
	sha256=d847c650b6b62cadf3eaedda8e23ae00e55c5221c44b5c43fda9a0d679c799ae
	url= # only Debian has this tarball
	;;
wal2json)
	variable=WAL2JSON_TARBALL package=wal2json suite=trixie version=2.6
	sha256=18b4bdec28c74a8fc98a11c72de38378a760327ef8e5e42e975b0029eb96ba0d
	url=https://github.com/eulerto/wal2json/archive/refs/tags/wal2json_${version/./_}.tar.gz
	;;
*) die "usage: $0 postgresql|pgtap|pg-auto-failover|pg-failover-slots|repmgr|wal2json" ;;
esac

has_tested_checksum() {
	[ "$(sha256sum <"$1" | cut -d' ' -f1)" = "$sha256" ]
}

named=${!variable:-}
if [ -n "$named" ]; then
	[ -f "$named" ] || die "$variable names $named, which is not a file; correct it or unset it"
	if ! has_tested_checksum "$named"; then
		case ${named##*/} in
		*"$version".tar.bz2 | *"$version".orig.tar.*)
			die "$named does not have the checksum of $package $version; download it again"
			;;
		esac
		say "$named is not the tested tarball of $package $version; this source is untested"
	fi
	realpath "$named"
	exit 0
fi

# Only a checked download is ever renamed to one of these.
pinned=$BUILD_DIR/downloads/$package-$version.tar
stand_in_suffix=-instead-of-$version.tar

download() {
	local log=$BUILD_DIR/logs/fetch-$package.log from_debian='' other
	mkdir -p "$BUILD_DIR/downloads"
	scratch=$(mktemp -d "$BUILD_DIR/downloads/partial.XXXXXX")
	trap 'rm -rf "$scratch"' EXIT

	say "Fetching the source of $package"
	if apt_in_suite "$scratch" deb-src "$suite" source --tar-only --download-only "$package" >"$log" 2>&1; then
		from_debian=$(find "$scratch/downloads" -name "${package}_*.orig.tar.*" ! -name '*.asc')
	fi

	if [ -n "$from_debian" ] && has_tested_checksum "$from_debian"; then
		mv "$from_debian" "$pinned"
	elif [ -n "$url" ] && curl --fail --silent --show-error --location --output "$scratch/tarball" "$url" >>"$log" 2>&1; then
		has_tested_checksum "$scratch/tarball" ||
			die "the download of $package $version has the wrong checksum; try again, or name a tarball with $variable="
		mv "$scratch/tarball" "$pinned"
	elif [ -n "$from_debian" ]; then
		other=${from_debian##*_}
		mv "$from_debian" "$BUILD_DIR/downloads/$package-${other%.orig.tar.*}$stand_in_suffix"
	else
		tail -n 10 "$log" >&2
		die "could not download $package; check the network, or name a tarball with $variable="
	fi
}

cached() {
	compgen -G "$pinned" || compgen -G "$BUILD_DIR/downloads/$package-*$stand_in_suffix"
}

cached >/dev/null || download
tarball=$(cached)
if [ "$tarball" != "$pinned" ]; then
	say "$package $version could not be had; using Debian's $tarball, which apt authenticated and which is untested; remove it to try again"
fi
echo "$tarball"
