#!/usr/bin/env bash
# Runs the linters over the project's own files.  "lint.sh indent" formats the
# C files instead.  Further arguments limit either to those files or folders.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

cd "$ROOT"
mode=check
if [ "${1:-}" = indent ]; then
	mode=indent
	shift
fi
[ $# -gt 0 ] || set -- extension t bench tools .ci
places=("$@")

"$ROOT/tools/packages.sh" build lint
"$ROOT/tools/build.sh" check

files_named() {
	find "${places[@]}" -type f -regextype posix-extended -regex ".*/($1)" | sort
}

# pgindent must be told every type's name.
type_names() {
	cat "$PATCHED_TREE/src/tools/pgindent/typedefs.list"
	{ sed -n 's/^+//p' core_hooks.patch && find extension t -name '*.[ch]' -exec cat {} +; } |
		perl -0777 -nE 'say $+ while /^typedef (?:[\w ]+\n\{(?s:.*?)^}\s*(\w+);|.*?\(\*(\w+)\)|[^(\n]*\b(\w+);)/mg'
}

run_pgindent() {
	local indent=$BUILD_DIR/obj-check/src/tools/pg_bsd_indent
	make -s -C "$indent"
	type_names >"$BUILD_DIR/typedefs.list"
	files_named '.*\.[ch]' | xargs -r perl "$PATCHED_TREE/src/tools/pgindent/pgindent" \
		--indent="$indent/pg_bsd_indent" --typedefs="$BUILD_DIR/typedefs.list" "$@"
}

lint_pgindent() {
	run_pgindent --check --diff
}

lint_perlcritic() {
	files_named '.*\.p[lm]' | xargs -r -n 20 -P "$JOBS" perlcritic --quiet --profile tools/perlcriticrc
}

lint_shellcheck() {
	files_named '.*\.sh|run|pg_headway_check' | xargs -r shellcheck --external-sources
}

lint_clang-tidy() {
	files_named '.*\.c' | sed -n '/^extension\//p' |
		xargs -r -I{} -P "$JOBS" clang-tidy --quiet {} -- -D_GNU_SOURCE -DHEADWAY_VERSION='""' -Iextension/common \
			-isystem "$BUILD_DIR/check/include/server" -isystem "$BUILD_DIR/check/include" 2>&1 |
		sed '/ warnings\? generated\.$/d'
}

if [ "$mode" = indent ]; then
	run_pgindent
	exit
fi

failed=()
for linter in pgindent perlcritic shellcheck clang-tidy; do
	say "$linter"
	"lint_$linter" || failed+=("$linter")
done
[ "${#failed[@]}" = 0 ] || die "lint failed: ${failed[*]}"
