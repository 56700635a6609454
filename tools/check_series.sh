#!/usr/bin/env bash
# Checks that PostgreSQL builds, with no warning, at each commit of the core patch.
# One unoptimised build moves from commit to commit.  A tree that has built once
# is not built again.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"
# shellcheck source=tools/series.sh
. "$ROOT/tools/series.sh"

"$ROOT/tools/source.sh" apply

work=$BUILD_DIR/obj-series
mkdir -p "$work"/{tree,built}

build_commit() {
	GIT_INDEX_FILE=$work/index series_git --work-tree="$work/tree" read-tree --reset -u "$1" &&
		cd "$work/tree" &&
		{ [ -f GNUmakefile ] || ./configure --enable-depend --enable-cassert --without-icu CFLAGS=-O0; } &&
		make -s -j"$JOBS" COPT=-Werror world-bin
}

mapfile -t commits < <(series_commits)
[ "${#commits[@]}" -gt 0 ] || die "the series has no commit"
for number in "${!commits[@]}"; do
	commit=${commits[number]}
	built=$work/built/$(series_git rev-parse "$commit^{tree}")
	[ -f "$built" ] || logged "$BUILD_DIR/logs/series.log" \
		"Building commit $((number + 1)), $(series_git log -1 --format=%s "$commit")" build_commit "$commit"
	touch "$built"
done
say "All ${#commits[@]} commits build"
