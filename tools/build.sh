#!/usr/bin/env bash
# Builds a server of the named flavour with the extension and the test rig.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

flavour=${1:-check}
"$ROOT/tools/server.sh" "$flavour"

objects=$BUILD_DIR/obj-extension-$flavour
mkdir -p "$objects"
# make cannot take every path that a checkout may have.
rsync -a --delete --exclude='*.o' --exclude='pg_headway--*.sql' \
	"$ROOT"/{Makefile,extension,t,sql,expected,tools} "$objects/source/"

build() {
	local make=(make -s -j"$JOBS" -C "$objects" "PG_CONFIG=$BUILD_DIR/$flavour/bin/pg_config" COPT=-Werror)
	"${make[@]}" -f "$objects/source/Makefile" install &&
		"${make[@]}" -f "$objects/source/t/rig/Makefile" rig
}
logged "$BUILD_DIR/logs/extension-$flavour.log" "Building pg_headway ($flavour)" build
