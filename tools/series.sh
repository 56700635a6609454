# shellcheck shell=bash
# The core patch as a git branch: what source.sh, carry.sh and check_series.sh share.
#
# PATCHED_TREE is a git repository.  Its tag "pristine" is PostgreSQL's release,
# and its tag "saved" is the series as core_hooks.patch has it.

# shellcheck disable=SC2034  # for the scripts that source this
PATCH_FILE=$ROOT/core_hooks.patch

# The user's own settings (line endings, signing, the form of patches), and any
# repository that a calling hook names, must not reach this one.
# shellcheck disable=SC2046  # one name a word
unset $(git rev-parse --local-env-vars)
export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1

series_git() {
	git -C "$PATCHED_TREE" "$@"
}

# Prints the commits of the branch, the first one first.
series_commits() {
	series_git rev-list --reverse pristine..HEAD
}

has_uncommitted_edits() {
	[ -n "$(series_git status --porcelain)" ]
}

has_unsaved_work() {
	has_uncommitted_edits || [ "$(series_git rev-parse HEAD)" != "$(series_git rev-parse 'saved^{commit}')" ]
}

release_of() {
	sed -n "s/^PACKAGE_VERSION='\(.*\)'/\1/p" "$1/configure" 2>/dev/null
}

# unpack_release TARBALL DIRECTORY VARIABLE: the user names the tarball with that variable.
unpack_release() {
	mkdir "$2"
	tar -xf "$1" -C "$2" --strip-components=1 --no-same-owner || die "could not unpack $1; download it again"
	[[ $(release_of "$2") =~ ^18\.[0-9]+$ ]] || die "$1 is not the source of PostgreSQL 18; name one that is with $3="
}

configure_repository() {
	git -C "$1" config user.name "The pg_headway project"
	git -C "$1" config user.email pg_headway@localhost
	# A collection would go on in the background, in a directory that has moved.
	git -C "$1" config gc.auto 0
}

# print_series REPOSITORY RELEASE: the commits above that tag, in the form of core_hooks.patch.
# Without the names of blobs, a commit's text changes only when it does itself.
print_series() {
	git -C "$1" format-patch --stdout --zero-commit --no-signature --no-stat --numbered "$2" |
		sed '/^index [0-9a-f]*\.\.[0-9a-f]/d'
}
