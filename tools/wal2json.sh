#!/usr/bin/env bash
# Builds the output plugin wal2json into the test rig of the named flavour.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

plugin=$BUILD_DIR/obj-extension-$1/rig/wal2json.so
tarball=$("$ROOT/tools/fetch.sh" wal2json)
if [ "$plugin" -nt "$tarball" ]; then
	exit
fi

# The stock server loads it too, so it gets no sanitizers.
build() {
	tar -xOf "$tarball" --wildcards '*/wal2json.c' |
		gcc -x c - -O1 -fno-strict-aliasing -fwrapv -D_GNU_SOURCE -shared -fPIC -o "$plugin" \
			-I"$("$BUILD_DIR/$1/bin/pg_config" --includedir-server)"
}
logged "$BUILD_DIR/logs/wal2json.log" "Building wal2json" build "$1"
