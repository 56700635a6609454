#!/usr/bin/env bash
# Keeps the branch in the patched work tree and core_hooks.patch in step.
#
#   source.sh apply            bring the branch up to date with the patch
#   source.sh save [NUMBER]    write the patch from the branch, after putting
#                              all uncommitted edits into the commit of that number

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"
# shellcheck source=tools/series.sh
. "$ROOT/tools/series.sh"

# The stamp is removed before the tree changes and written after, so an
# interrupted run is never trusted.
unpacked_stamp=$BUILD_DIR/pristine.sha256

scratch=$(mktemp -d "$BUILD_DIR/source.XXXXXX")
trap 'rm -rf "$scratch"' EXIT

has_branch() {
	[ -d "$PATCHED_TREE/.git" ]
}

# The tag's message is the sum of the patch, so that the two change at once.
mark_saved() {
	git -C "$1" tag --force --message "$(sha256sum <"$PATCH_FILE")" saved "$2" >/dev/null
}

patch_is_applied() {
	[ "$(series_git tag --list --format='%(contents:subject)' saved)" = "$(sha256sum <"$PATCH_FILE")" ]
}

refuse_unfinished_rebase() {
	[ "$(series_git branch --show-current)" = series ] ||
		die "$PATCHED_TREE is not on the branch \"series\"; finish or abort the rebase there, or check that branch out"
}

unpack() {
	local tarball sum
	tarball=$("$ROOT/tools/fetch.sh" postgresql)
	sum=$(sha256sum <"$tarball")
	if [ -d "$PRISTINE_TREE" ] && [ "$sum" = "$(cat "$unpacked_stamp" 2>/dev/null)" ]; then
		return
	fi
	say "Unpacking PostgreSQL"
	unpack_release "$tarball" "$scratch/unpacked" PG_TARBALL
	if has_branch && has_unsaved_work; then
		die "PostgreSQL's source has changed, and $PATCHED_TREE has edits of its own; save them with make patch, or move that directory away"
	fi
	rm -rf "$unpacked_stamp" "$PRISTINE_TREE" "$PATCHED_TREE" "$BUILD_DIR"/obj-*
	mv "$scratch/unpacked" "$PRISTINE_TREE"
	echo "$sum" >"$unpacked_stamp"
}

# commit_patch TREE: adds the commits of core_hooks.patch, exactly or not at all.
commit_patch() {
	git -C "$1" am --quiet --committer-date-is-author-date --whitespace=nowarn "$PATCH_FILE" >/dev/null ||
		die_of_patch
}

create_branch() {
	local tree=$scratch/tree
	[ ! -e "$PATCHED_TREE" ] || die "$PATCHED_TREE is not a git repository; remove it, after copying any edits of your own"
	cp -a "$PRISTINE_TREE" "$tree"
	git -C "$tree" init --quiet --initial-branch=series
	configure_repository "$tree"
	printf '%s\n' '*.orig' '*.rej' '*~' >>"$tree/.git/info/exclude"
	git -C "$tree" -c core.compression=1 add --all --force
	git -C "$tree" commit --quiet --message PostgreSQL
	git -C "$tree" tag pristine
	commit_patch "$tree"
	mark_saved "$tree" HEAD
	mv "$tree" "$PATCHED_TREE"
}

# The new series is made in a second work tree, so that files which it does not
# change keep their times, and are not rebuilt.  Unsaved work moves on top of it.
update_branch() {
	local old new status=0
	refuse_unfinished_rebase
	if has_uncommitted_edits; then
		die "core_hooks.patch has changed, and $PATCHED_TREE has edits of its own; commit or stash them there, and run this again"
	fi
	series_git merge-base --is-ancestor saved HEAD ||
		die "core_hooks.patch has changed, and so have the commits in $PATCHED_TREE; move that directory away, run this again, and redo the edits"
	series_git worktree prune
	series_git worktree add --quiet --detach "$scratch/tree" pristine
	commit_patch "$scratch/tree"
	old=$(series_git rev-parse 'saved^{commit}')
	new=$(git -C "$scratch/tree" rev-parse HEAD)
	series_git worktree remove "$scratch/tree"

	series_git rebase --quiet --onto "$new" "$old" || status=$?
	mark_saved "$PATCHED_TREE" "$new"
	[ "$status" = 0 ] || die "your commits in $PATCHED_TREE conflict with the new core_hooks.patch; finish the rebase there"
}

apply() {
	unpack
	if has_branch && patch_is_applied; then
		return
	fi
	say "Applying core_hooks.patch"
	if has_branch; then
		update_branch
	else
		create_branch
	fi
}

commit_edits_into() {
	local number=$1 commits
	mapfile -t commits < <(series_commits)
	[[ $number =~ ^[0-9]+$ && $((10#$number)) -ge 1 && $((10#$number)) -le ${#commits[@]} ]] ||
		die "say which commit the edits in $PATCHED_TREE belong to, with INTO= and a number from 1 to ${#commits[@]}, or commit them there"
	series_git add --all
	series_git commit --quiet --fixup "${commits[10#$number - 1]}"
}

save() {
	has_branch || die "there is no patched work tree yet; run make server first"
	refuse_unfinished_rebase
	patch_is_applied ||
		die "core_hooks.patch has changed since it was applied, and this would undo that; run tools/source.sh apply first"
	if has_uncommitted_edits; then
		commit_edits_into "${1:-}"
	fi
	GIT_SEQUENCE_EDITOR=true series_git rebase --quiet --interactive --autosquash pristine ||
		die "the edits conflict with another commit; finish the rebase in $PATCHED_TREE, and run this again"

	print_series "$PATCHED_TREE" pristine >"$scratch/new.patch"
	cmp -s "$scratch/new.patch" "$PATCH_FILE" || cp "$scratch/new.patch" "$PATCH_FILE"
	mark_saved "$PATCHED_TREE" HEAD
	"$ROOT/tools/mirrors.pl" refresh "$PATCHED_TREE"
	say "core_hooks.patch and extension/mirrors.txt are up to date"
}

case ${1:-} in
apply | save) "$@" ;;
*) die "usage: $0 apply|save" ;;
esac
