#!/usr/bin/env bash
# Builds release 0.1.0, server and extension, into build/released for the tests
# of upgrades.  It is built by its own scripts, from this repository's history.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

commit=558d584
prefix=$BUILD_DIR/released
work=$BUILD_DIR/released-work

# A link stands for a build that is kept elsewhere.
if [ -L "$prefix" ] || [ "$(cat "$prefix/commit" 2>/dev/null)" = "$commit" ]; then
	exit
fi

"$ROOT/tools/packages.sh" build full
git -C "$ROOT" cat-file -e "$commit^{commit}" ||
	die "release 0.1.0 is commit $commit, which this checkout lacks; use a clone with the whole history"
tarball=$("$ROOT/tools/fetch.sh" postgresql)

rm -rf "$prefix" "$work"
mkdir -p "$work/source"
git -C "$ROOT" archive "$commit" | tar -x -C "$work/source"
# No test measures its speed.
BUILD_DIR=$work/build PG_TARBALL=$tarball CONFIGURE_FLAGS=CFLAGS=-O0 "$work/source/tools/server.sh" release "$prefix"
logged "$BUILD_DIR/logs/released.log" "Building pg_headway 0.1.0" \
	make -s -j"$JOBS" -C "$work/source" "PG_CONFIG=$prefix/bin/pg_config" install
echo "$commit" >"$prefix/commit"
rm -rf "$work"
