# shellcheck shell=bash
# The core patch as a git branch: what source.sh and check_series.sh share.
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
