#!/usr/bin/env bash
# Keeps the patched work tree and core_hooks.patch in step.
#
#   source.sh apply            bring the work tree up to date with the patch
#   source.sh save [COMMIT]    fold the work tree's edits into the patch's commits,
#                              or all into the one of that number

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

patch_file=$ROOT/core_hooks.patch

# Stamps are removed before a tree changes and written after, so an
# interrupted run is never trusted.
unpacked_stamp=$BUILD_DIR/pristine.sha256
applied_stamp=$BUILD_DIR/postgres.applied

scratch=$(mktemp -d "$BUILD_DIR/source.XXXXXX")
trap 'rm -rf "$scratch"' EXIT

# Of the hunks alone, so that editing a commit's message disturbs nothing.
patch_sum() {
	sed -n '/^---$/!{/^[-+ ]/p}' "$patch_file" | sha256sum
}

# The work tree's changes, with no dates or local paths in them.
work_tree_diff() {
	mkdir -p "$scratch/diff"
	ln -sfn "$PRISTINE_TREE" "$scratch/diff/a"
	ln -sfn "$PATCHED_TREE" "$scratch/diff/b"
	{ env -C "$scratch/diff" LC_ALL=C diff -ruNp -x '*.orig' -x '*.rej' -x '*~' a/ b/ || [ $? = 1 ]; } |
		sed -E '/^diff -ruNp /d; s/^((---|\+\+\+) [ab]\/[^\t]*)\t.*/\1/'
}

# The stamp holds two sums: the patch as applied, and the tree that it gave.
write_applied_stamp() {
	{ patch_sum && work_tree_diff | sha256sum; } >"$scratch/stamp"
	mv "$scratch/stamp" "$applied_stamp"
}

patch_is_applied() {
	[ -f "$applied_stamp" ] && [ "$(patch_sum)" = "$(sed -n 1p "$applied_stamp")" ]
}

refuse_to_lose_edits() {
	if [ -f "$applied_stamp" ] && [ -d "$PATCHED_TREE" ] &&
		[ "$(work_tree_diff | sha256sum)" != "$(sed -n 2p "$applied_stamp")" ]; then
		die "$1, and $PATCHED_TREE has edits of its own; move that directory away, run this again, and redo the edits"
	fi
}

unpack() {
	local tarball sum
	tarball=$("$ROOT/tools/fetch.sh" postgresql)
	sum=$(sha256sum <"$tarball")
	if [ -d "$PRISTINE_TREE" ] && [ "$sum" = "$(cat "$unpacked_stamp" 2>/dev/null)" ]; then
		return
	fi
	say "Unpacking PostgreSQL"
	mkdir "$scratch/unpacked"
	tar -xf "$tarball" -C "$scratch/unpacked" --strip-components=1 --no-same-owner ||
		die "could not unpack $tarball; download it again"
	grep -qs "^PACKAGE_VERSION='18\." "$scratch/unpacked/configure" ||
		die "$tarball is not the source of PostgreSQL 18; name one that is with PG_TARBALL="
	refuse_to_lose_edits "PostgreSQL's source has changed"
	rm -rf "$unpacked_stamp" "$applied_stamp" "$PRISTINE_TREE" "$PATCHED_TREE" "$BUILD_DIR"/obj-*
	mv "$scratch/unpacked" "$PRISTINE_TREE"
	echo "$sum" >"$unpacked_stamp"
}

apply() {
	unpack
	if [ -d "$PATCHED_TREE" ] && patch_is_applied; then
		return
	fi
	refuse_to_lose_edits "core_hooks.patch has changed"
	say "Applying core_hooks.patch"
	cp -al "$PRISTINE_TREE" "$scratch/patched"
	apply_core_hooks "$scratch/patched"
	rm -f "$applied_stamp"
	# Unchanged files keep their times, so only what changed is rebuilt.
	rsync -rlp --checksum --delete "$scratch/patched/" "$PATCHED_TREE/"
	write_applied_stamp
}

save() {
	[ -f "$applied_stamp" ] || die "there is no patched work tree yet; run make server first"
	patch_is_applied ||
		die "core_hooks.patch has changed since it was applied, and this would undo that; move $PATCHED_TREE away, run tools/source.sh apply, and redo the edits"
	"$ROOT/tools/fold.pl" "$patch_file" "$PRISTINE_TREE" "$PATCHED_TREE" "${1:-}" >"$scratch/new.patch"
	cmp -s "$scratch/new.patch" "$patch_file" || cp "$scratch/new.patch" "$patch_file"
	write_applied_stamp
	"$ROOT/tools/mirrors.pl" refresh "$PATCHED_TREE"
	say "core_hooks.patch and extension/mirrors.txt are up to date"
}

case ${1:-} in
apply | save) "$@" ;;
*) die "usage: $0 apply|save" ;;
esac
