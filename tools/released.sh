#!/usr/bin/env bash
# Builds earlier releases, server and extension, into build/releases for the tests
# of upgrades: released.sh [VERSION...].  Each is built by its own scripts, from
# this repository's history.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

declare -A commits=([0.1.0]=558d584 [0.2.0]=bac41c8)

build_release() {
	local version=$1 commit=${commits[$1]:-} prefix=$BUILD_DIR/releases/$1 work=$BUILD_DIR/release-work tarball
	[ -n "$commit" ] || die "there is no release \"$version\"; choose from ${!commits[*]}"

	# A link stands for a build that is kept elsewhere.
	if [ -L "$prefix" ] || [ "$(cat "$prefix/commit" 2>/dev/null)" = "$commit" ]; then
		return
	fi

	"$ROOT/tools/packages.sh" build full
	git -C "$ROOT" cat-file -e "$commit^{commit}" ||
		die "release $version is commit $commit, which this checkout lacks; use a clone with the whole history"
	tarball=$("$ROOT/tools/fetch.sh" postgresql)

	rm -rf "$prefix" "$work"
	mkdir -p "$work/source"
	git -C "$ROOT" archive "$commit" | tar -x -C "$work/source"
	# No test measures its speed.
	BUILD_DIR=$work/build PG_TARBALL=$tarball CONFIGURE_FLAGS=CFLAGS=-O0 "$work/source/tools/server.sh" release "$prefix"
	logged "$BUILD_DIR/logs/released.log" "Building pg_headway $version" \
		make -s -j"$JOBS" -C "$work/source" "PG_CONFIG=$prefix/bin/pg_config" install
	echo "$commit" >"$prefix/commit"
	rm -rf "$work"
}

[ $# -gt 0 ] || set -- "${!commits[@]}"
for version; do
	build_release "$version"
done
