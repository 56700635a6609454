#!/usr/bin/env bash
# Puts a pgBackRest that knows PostgreSQL 18 into build/outside/bin.
#
# It comes from a later Debian suite, unpacked and not installed, and runs on
# that suite's C library.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

suite=$POSTGRESQL_SUITE
home=$BUILD_DIR/outside/pgbackrest
program=$BUILD_DIR/outside/bin/pgbackrest
[ ! -x "$program" ] || exit 0

unpack() {
	apt_in_suite "$home" deb "$suite" download pgbackrest libc6 libxml2-16 &&
		find "$home/downloads" -name '*.deb' -print0 | xargs -0 -I{} dpkg-deb --extract {} "$home/root"
}

rm -rf "$home"
logged "$BUILD_DIR/logs/pgbackrest.log" "Installing pgBackRest" unpack
loader=$(find "$home/root" -type f -name 'ld-linux*.so*')
mkdir -p "${program%/*}"

# It starts its own workers by the name that it was called by.
cat >"$program" <<END
#!/bin/sh
exec "$loader" --argv0 "$program" --library-path "${loader%/*}" "$home/root/usr/bin/pgbackrest" "\$@"
END
chmod a+rx "$program"
