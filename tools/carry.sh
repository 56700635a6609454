#!/usr/bin/env bash
# Carries core_hooks.patch to another minor release of PostgreSQL, pins that
# release, and names what is left to read: carry.sh TARBALL
#
# The work is done in a repository of its own, whose tag "pristine" is the old
# release and whose tag "new" is the other.  After a conflict, the same command
# goes on from there.  The checkout changes only once every commit is carried.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"
# shellcheck source=tools/series.sh
. "$ROOT/tools/series.sh"
# shellcheck source=tools/sandbox.sh
. "$ROOT/tools/sandbox.sh"

tarball=${1:-}
tarball=${tarball/#\~\//$HOME/}
[ -n "$tarball" ] || die "name the other release's source, as in: make carry TO=postgresql-18.7.tar.bz2"
[ -f "$tarball" ] || die "TO names $tarball, which is not a file; name a tarball of PostgreSQL 18"
checksum=$(sha256sum <"$tarball" | cut -d' ' -f1)

work=$BUILD_DIR/carry
tree=$work/series
stock=$work/new

carry_git() {
	git -C "$tree" "$@"
}

# Work on the same tarball and the same patch is taken up again.
begin() {
	local inputs
	inputs="$checksum $(sha256sum <"$PATCH_FILE")"
	[ "$inputs" != "$(cat "$work/inputs" 2>/dev/null)" ] || return 0

	rm -rf "$work"
	mkdir -p "$work/carried"
	unpack_release "$tarball" "$stock" TO
	"$ROOT/tools/source.sh" apply
	[ "$(release_of "$stock")" != "$(release_of "$PRISTINE_TREE")" ] ||
		die "core_hooks.patch is made for PostgreSQL $(release_of "$stock") already; name another release with TO="
	! has_unsaved_work || die "$PATCHED_TREE has edits of its own; save them with make patch first"

	git clone --quiet --no-checkout "$PATCHED_TREE" "$tree"
	configure_repository "$tree"
	# Both sides add their tests at the end of the same lists.
	echo 'meson.build merge=union' >"$tree/.git/info/attributes"
	carry_git reset --quiet pristine
	carry_git --work-tree="$stock" -c core.compression=1 add --all --force
	carry_git commit --quiet --message "PostgreSQL $(release_of "$stock")"
	carry_git tag new
	carry_git reset --quiet --hard
	echo "$inputs" >"$work/inputs"
}

# build_stock TAG: builds one of the two releases, without the patch.
build_stock() {
	mkdir -p "$work/$1" && cd "$work/$1" &&
		{ [ "$1" = new ] || carry_git archive "$1" | tar -x; } &&
		./configure --enable-cassert --enable-injection-points --enable-tap-tests --without-icu CFLAGS=-O0 &&
		make -s -j"$JOBS" world-bin
}

# passes_on_stock TAG TEST: runs a TAP or pg_regress test on that build.
passes_on_stock() {
	local stock=$work/$1 test=$2 log=$BUILD_DIR/logs/carry-$1-${2//\//-}.log only success
	case $test in
	*.pl) only=(REGRESS= "PROVE_TESTS=t/${test##*/}") success='^Result: PASS' ;;
	*) only=(TAP_TESTS= "REGRESS=$(basename "$test" .sql)") success='^# All 1 tests passed' ;;
	esac
	give_to_server_user "$stock"
	# Without its fix, a test may wait for something that never comes.
	as_server_user env -u INITDB_TEMPLATE -u TESTDATADIR -u TESTLOGDIR -u TEMP_CONFIG -u PERL5LIB \
		"HOME=$stock" PG_TEST_TIMEOUT_DEFAULT=30 PGCTLTIMEOUT=30 \
		make -C "$stock/${test%/*/*}" check ISOLATION= "${only[@]}" >"$log" 2>&1 && grep -q "$success" "$log"
}

# all_pass_on_stock TAG RELEASE COMMIT TEST...: tries a commit's tests without its fix.
all_pass_on_stock() {
	local tag=$1 version=$2 commit=$3 test
	if [ ! -f "$work/built-$tag" ]; then
		(logged "$BUILD_DIR/logs/carry.log" "Building PostgreSQL $version, to try the tests of the fixes" build_stock "$tag") || exit
		touch "$work/built-$tag"
	fi
	carry_git archive "$commit" -- "${test_files[@]}" | tar -xm -C "$work/$tag" || exit
	for test in "${@:4}"; do
		say "Trying $test on $version without its fix"
		passes_on_stock "$tag" "$test" || return 1
	done
}

# A release fixes a fault in its own words, so ask the commit's tests.  They count
# only if the release has changed one of the files that the commit fixes, and if
# the old release fails them: some only guard a speed-up, and pass anywhere.
release_has_fix() {
	local commit=$1 tests
	mapfile -t tests < <(printf '%s\n' "${test_files[@]}" | grep -E '/(t/.*\.pl|sql/.*\.sql)$')
	if [ "${#tests[@]}" = 0 ] || [ "${#code_files[@]}" = 0 ] || carry_git diff --quiet pristine new -- "${code_files[@]}"; then
		return 1
	fi
	all_pass_on_stock new "$release" "$commit" "${tests[@]}" &&
		! all_pass_on_stock pristine "$(release_of "$PRISTINE_TREE")" "$commit" "${tests[@]}"
}

# Sets test_files and code_files to those of a commit.
sort_files() {
	local files pattern='/(t|sql|expected|specs)/|/meson\.build$'
	files=$(carry_git diff-tree -r --no-commit-id --name-only "$1")
	mapfile -t test_files < <(grep -E "$pattern" <<<"$files")
	mapfile -t code_files < <(grep -vE "$pattern" <<<"$files")
}

# A fix that is left out keeps its test, which goes on to check the release's own.
carry_commit() {
	local commit=$1 title=$2 subject conflicts
	subject=$(carry_git log -1 --format=%s "$commit")
	sort_files "$commit"
	if [ "$(cat "$work/picked" 2>/dev/null)" != "$commit" ]; then
		local has_fix=false
		! release_has_fix "$commit" || has_fix=true
		carry_git reset --quiet --hard
		carry_git cherry-pick --no-commit "$commit" >"$work/pick.log" 2>&1 || [ -n "$(carry_git ls-files --unmerged)" ] ||
			die "git could not take $title: $(cat "$work/pick.log")"
		! "$has_fix" || carry_git restore --source=HEAD --staged --worktree -- "${code_files[@]}"
		echo "$commit" >"$work/picked"
	fi

	conflicts=$(
		carry_git diff --name-only --diff-filter=U
		carry_git grep --cached -l '^<<<<<<< ' -- "${code_files[@]}" "${test_files[@]}" || true
	)
	[ -z "$conflicts" ] || die "$title conflicts with PostgreSQL $release in:
$conflicts
Resolve that in $tree, \"git add\" the files, and run this again"

	if [ "${#code_files[@]}" -gt 0 ] && carry_git diff --cached --quiet -- "${code_files[@]}"; then
		printf '%s\n\tgit diff pristine new -- %s\n' "$title" "${code_files[*]}" >>"$work/left_out"
		carry_git diff --cached --quiet || carry_git commit --quiet --message "Test only: $subject" \
			--message "PostgreSQL $release has this fix." --date "$(carry_git log -1 --format=%aD "$commit")"
	else
		carry_git commit --quiet --reuse-message "$commit"
	fi
}

# changed_functions FROM TO: prints "FUNCTION in FILE" for each that differs.
changed_functions() {
	carry_git diff --unified=0 "$1" "$2" -- '*.c' '*.h' |
		perl -nE '$file = $1 if m{^\+\+\+ b/(.*)}; say "$1 in $file" if /^@@ .*? @@ (\w+)\(/' | sort -u
}

section() {
	printf '\n%s\n\n%s\n' "$1" "${2:-None.}"
}

report() {
	local mirrored
	echo "core_hooks.patch is now made for PostgreSQL $release, which tools/fetch.sh and META.json pin."
	echo "Read these in $tree, where \"git diff pristine new\" shows what the release changed."
	section "Fixes that the release has, and that are left out.  Compare its own with each, and update docs/hooks.md:" \
		"$(cat "$work/left_out" 2>/dev/null)"
	section "Functions that both the release and the series change:" \
		"$(comm -12 <(changed_functions pristine new) <(changed_functions pristine saved))"
	if mirrored=$("$ROOT/tools/mirrors.pl" check "$tree" 2>&1); then
		"$ROOT/tools/mirrors.pl" record "$tree"
	fi
	section "Code that the extension mirrors, and that has changed:" "$mirrored"
	printf '\n%s\n' 'Then run "make test".'
}

pin_release() {
	mkdir -p "$BUILD_DIR/downloads"
	[ "$tarball" -ef "$BUILD_DIR/downloads/postgresql-18-$release.tar" ] || cp "$tarball" "$BUILD_DIR/downloads/postgresql-18-$release.tar"
	sed -i "/^postgresql)/,/;;/ { s/ version=.*/ version=$release/; s/sha256=.*/sha256=$checksum/ }" "$ROOT/tools/fetch.sh"
	sed -i "s/\"PostgreSQL\": \".*\"/\"PostgreSQL\": \">= $release.0, < 18.$((${release#18.} + 1)).0\"/" "$ROOT/META.json"
}

begin
release=$(release_of "$stock")
number=0
for commit in $(carry_git rev-list --reverse pristine..saved); do
	number=$((number + 1))
	[ -f "$work/carried/$commit" ] || carry_commit "$commit" "commit $number, \"$(carry_git log -1 --format=%s "$commit")\""
	touch "$work/carried/$commit"
done

print_series "$tree" new >"$work/core_hooks.patch"
pin_release
cp "$work/core_hooks.patch" "$PATCH_FILE"
rm "$work/inputs"
report | tee "$work/to_read.txt"
