#!/usr/bin/env bash
# Runs test suites; t/README.md lists them.
#
#   test.sh                          all that CI runs
#   test.sh full                     that, with sanitizers, the long runs and every other suite
#   test.sh SUITE...                 lint, series, unit, fuzz, regress, isolation, core,
#                                    pooled, outside, debian, world, world-on, sanitize, long
#   test.sh tap [FILE...]
#   test.sh core-tap DIR [FILE...]

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"
# shellcheck source=tools/sandbox.sh
. "$ROOT/tools/sandbox.sh"

flavour=${FLAVOUR:-check}
objects=$BUILD_DIR/obj-extension-$flavour
pg_config=$BUILD_DIR/$flavour/bin/pg_config

# Tests wait more than they compute.
test_jobs=${TEST_JOBS:-$((JOBS + 1))}

make_rig() {
	logged "$BUILD_DIR/logs/$1.log" "Building the $1" make -s -j"$JOBS" -C "$objects" \
		-f "$objects/source/t/rig/Makefile" "PG_CONFIG=$pg_config" COPT=-Werror "$1"
}

suite_lint() {
	"$ROOT/tools/lint.sh"
}

suite_series() {
	"$ROOT/tools/check_series.sh"
}

suite_unit() {
	local source programs=()
	make_rig units
	while IFS= read -r source; do
		programs+=("$objects/${source%.c}")
	done < <(cd t && find unit -name '*_test.c' | sort)
	[ "${#programs[@]}" -gt 0 ] || die "there are no unit tests"
	CMOCKA_MESSAGE_OUTPUT=TAP prove --exec '' "${programs[@]}"
}

suite_fuzz() {
	local source name
	make_rig fuzzers
	for source in t/fuzz/*_fuzz.c; do
		name=$(basename "$source" .c)
		logged "$TESTLOGDIR/$name.log" "Fuzzing with $name" "$objects/fuzz/$name" \
			-seed=1 -runs="${FUZZ_RUNS:-100000}" -artifact_prefix="$TESTLOGDIR/$name-"
	done
}

# Runs a command against a throwaway server with the given configuration.
with_server() {
	local data=$TESTDATADIR/$1 configuration=$2 status=0
	shift 2
	as_server_user cp -a "$INITDB_TEMPLATE" "$data"
	printf "%s\nlisten_addresses = ''\nunix_socket_directories = '%s'\n" \
		"$configuration" "$TMPDIR" >>"$data/postgresql.conf"
	as_server_user pg_ctl start -s -D "$data" -l "$TESTLOGDIR/${data##*/}.log"
	PGHOST=$TMPDIR PGUSER=$(as_server_user id -un) "$@" || status=$?
	as_server_user pg_ctl stop -s -D "$data"
	return "$status"
}

suite_regress() {
	! grep -E '^(not ok|# Looks like)' expected/*.out || die "a failed pgTAP test stands in the expected output"
	with_server regress "shared_preload_libraries = 'pg_headway'" \
		make -s -C "$objects" -f "$objects/source/Makefile" "PG_CONFIG=$pg_config" \
		"EXTRA_REGRESS_OPTS=--outputdir=$TESTLOGDIR/regress" installcheck
}

suite_isolation() {
	local specs
	mapfile -t specs < <(basename -s .spec t/specs/*.spec)
	with_server isolation "$(cat t/all_features.conf)
		wal_level = logical
		max_prepared_transactions = 10
		autovacuum = off
		dynamic_library_path = '\$libdir:$RIG_DIR'
		output_plugin_libraries = 'catalog_probe'" \
		"${PG_REGRESS%/regress/*}/isolation/pg_isolation_regress" --bindir="${pg_config%/*}" \
		--inputdir=t --outputdir="$TESTLOGDIR/isolation" "${specs[@]}"
}

# prove passes a file that skips itself.
prove_without_skips() {
	local output=$TMPDIR/prove-$BASHPID.out
	as_server_user prove --timer -j"$test_jobs" "$@" 2>&1 | tee "$output"
	! grep -q ' skipped: ' "$output" || die "a test skipped itself"
}

suite_tap() {
	[ $# -gt 0 ] || set -- t/*.pl

	# Each query starts a psql, and a sanitized one takes three times as long to start.
	if [ "$flavour" = sanitize ]; then
		mkdir "$TMPDIR/clients"
		ln -s "$STOCK_PREFIX"/bin/{psql,pgbench} "$TMPDIR/clients"
		PATH=$TMPDIR/clients:$PATH
	fi
	prove_without_skips "$@"
}

suite_core() {
	prove_without_skips t/core/*.pl
}

# The features that must run in each of PostgreSQL's TAP suites, by their names
# in Headway::Counters.
declare -A features_of=(
	[src/test/recovery]="early_send double_writes batched_output inline_apply"
	[src/test/subscription]="double_writes batched_output inline_apply"
	[contrib/test_decoding]=double_writes
	[src/bin/pg_rewind]=double_writes
	[src/bin/pg_basebackup]=double_writes
)

require_features() {
	local feature
	echo "Features that ran: $(sort -u "$COUNTERS_FILE" | xargs)"
	for feature; do
		grep -qx "$feature" "$COUNTERS_FILE" || die "the feature $feature did not run"
	done
}

# One of PostgreSQL's TAP suites, whose clusters start from a template that has
# the extension, so that Headway::Counters can read the views.
suite_core-tap() {
	local directory=$1 configuration=${configuration:-$PWD/t/all_features.conf} expected=()
	shift
	# Only a whole suite is sure to reach its features.
	if [ $# = 0 ]; then
		[ -n "${features_of[$directory]:-}" ] || die "name the features that $directory must run, in tools/test.sh"
		read -r -a expected <<<"${features_of[$directory]}"
		set -- "$PATCHED_TREE/$directory"/t/*.pl
	fi

	export TESTDATADIR=$TESTDATADIR/${directory##*/} TESTLOGDIR=$TESTLOGDIR/${directory##*/}
	as_server_user mkdir "$TESTDATADIR" "$TESTLOGDIR"
	as_server_user cp -a "$INITDB_TEMPLATE" "$TESTDATADIR/template"
	export INITDB_TEMPLATE=$TESTDATADIR/template COUNTERS_FILE=$TESTDATADIR/counters
	# As after initdb, no read of the catalog may write WAL: some tests count on that.
	printf '%s\n' 'CREATE EXTENSION pg_headway' 'VACUUM FREEZE' |
		as_server_user postgres --single -D "$INITDB_TEMPLATE" -c exit_on_error=on -c log_checkpoints=off postgres >/dev/null

	cd "$PATCHED_TREE/$directory"
	TEMP_CONFIG=$configuration REGRESS_SHLIB=$SERVER_OBJECTS/src/test/regress/regress.so \
		enable_injection_points=yes with_icu=yes TAR=tar GZIP_PROGRAM=gzip LZ4=lz4 ZSTD=zstd \
		as_server_user prove --timer -j"$test_jobs" \
		--exec 'perl -MHeadway::Counters -MHeadway::CoreExceptions' "${@/#*\//t/}"
	require_features "${expected[@]}"
}

# PostgreSQL's tests of subscriptions, with every transaction offered to the pool.
suite_pooled() {
	local configuration=$TMPDIR/pooled.conf
	{ cat t/all_features.conf && echo 'pg_headway.debug_force_apply_pool = on'; } >"$configuration"
	features_of[src/test/subscription]=${features_of[src/test/subscription]/inline_apply/pooled_apply}
	export TESTDATADIR=$TESTDATADIR/pooled TESTLOGDIR=$TESTLOGDIR/pooled
	as_server_user mkdir "$TESTDATADIR" "$TESTLOGDIR"
	suite_core-tap src/test/subscription "$@"
}

suite_outside() {
	[ $# -gt 0 ] || set -- t/full/*.pl
	PATH=$PATH:$BUILD_DIR/outside/bin test_jobs=1 prove_without_skips "$@"
}

suite_debian() {
	"$ROOT/tools/debian/root.sh"
}

# check-world writes all over the build tree, and in one directory of the source,
# so the servers' user borrows them.
check_world() {
	local log=$TESTLOGDIR/$1.log status=0 borrowed=("$SERVER_OBJECTS" "$PATCHED_TREE/src/interfaces/ecpg/preproc/t")
	shift
	give_to_server_user "${borrowed[@]}"
	as_server_user env -u INITDB_TEMPLATE -u TESTDATADIR -u TESTLOGDIR -u PERL5LIB -u PG_REGRESS "$@" \
		make -k -Otarget -j"$test_jobs" -C "$SERVER_OBJECTS" check-world >"$log" 2>&1 || status=$?
	chown -R "$(id -u)" "${borrowed[@]}"
	perl tools/world_failures.pl "$log" >"$TMPDIR/failures"
	echo "$(grep -c '^# +++ ' "$log") suites ran" >&2
	[ "$status" = 0 ] || [ -s "$TMPDIR/failures" ] || die "check-world failed; see ${log##*/}"
}

suite_world() {
	check_world world
	! grep . "$TMPDIR/failures"
}

suite_world-on() {
	sed "s,'pg_headway','$BUILD_DIR/$flavour/lib/pg_headway'," t/all_features.conf >"$TMPDIR/features.conf"
	export COUNTERS_FILE=$TMPDIR/world-counters
	check_world world-on "TEMP_CONFIG=$TMPDIR/features.conf" \
		"PERL5OPT=-I$PWD/t/lib -MHeadway::Counters -MHeadway::CoreExceptions"
	require_features double_writes batched_output inline_apply
	! grep -vxFf <(cut -d' ' -f1 t/core_exceptions.txt | grep -v '\.pl$') "$TMPDIR/failures"
}

# This and "long" repeat tests, so their logs go in directories of their own.
suite_sanitize() {
	env -u INITDB_TEMPLATE -u TMPDIR FLAVOUR=sanitize "RESULTS_DIR=$RESULTS_DIR/sanitize" "$ROOT/tools/test.sh" unit regress isolation tap
}

# The tests that have a long form, on the optimised server.  The highest numbers
# take longest, so they start first.
suite_long() {
	local files
	mapfile -t files < <(grep -lE 'Headway::Seeds|FULL_RUN' t/*.pl | sort -r)
	env -u INITDB_TEMPLATE -u TMPDIR FLAVOUR=release FULL_RUN=1 "RESULTS_DIR=$RESULTS_DIR/long" "$ROOT/tools/test.sh" tap "${files[@]}"
}

# A failure ends the suite at once, and the other suites still run.
run_suite() {
	local status verdict=passed start=$SECONDS
	say "Suite: $*"
	set +e
	(set -e; "suite_$1" "${@:2}")
	status=$?
	set -e
	[ "$status" = 0 ] || verdict=FAILED
	printf '%s %5d s  %s\n' "$verdict" $((SECONDS - start)) "$*" >>"$verdicts"
}

# "outside", "debian" and "long" wait much, for timers and for servers to start,
# so they run beside the rest.  The pipes carry nothing: unlike "&", they leave
# all in the foreground, where Ctrl-C reaches them.
run_every_suite() {
	local suite directory logs=("$TESTLOGDIR"/{outside-and-debian,long}.log)
	# Suites with sandboxes of their own must not pick the same ports.
	export PG_TEST_PORT_DIR=$TMPDIR/ports
	{
		run_suite outside
		run_suite debian
	} >"${logs[0]}" 2>&1 | run_suite long >"${logs[1]}" 2>&1 | {
		# "sanitize" has all of "tap", with the same assertions.
		for suite in "${ci_suites[@]}" sanitize pooled world world-on; do
			[ "$suite" = tap ] || run_suite "$suite"
		done
		for directory in src/test/{recovery,subscription} contrib/test_decoding src/bin/{pg_rewind,pg_basebackup}; do
			run_suite core-tap "$directory"
		done
	}
	cat "${logs[@]}"
}

ci_suites=(lint series unit fuzz regress isolation tap core)
every_suite=false
if [ "${1:-}" = full ]; then
	export FUZZ_RUNS=${FUZZ_RUNS:-5000000} SEED_PERCENT=${SEED_PERCENT:-20}
	every_suite=true
	set -- tap outside  # for what they need built
fi
[ $# -gt 0 ] || set -- "${ci_suites[@]}"
if [[ $1 == core-tap || ${2:-} == *.pl ]]; then
	suites=("$1") arguments=("${@:2}")
else
	suites=("$@") arguments=()
fi
for suite in "${suites[@]}"; do
	declare -F "suite_$suite" >/dev/null || die "there is no suite \"$suite\"; t/README.md lists them"
done

"$ROOT/tools/packages.sh" build test
"$ROOT/tools/build.sh" "$flavour"
if [[ " $* " == *" outside "* ]]; then
	"$ROOT/tools/outside_tools.sh" "$flavour"
fi
if [[ " $* " =~ \ (tap|outside)\  && ! -L $BUILD_DIR/stock ]]; then
	"$ROOT/tools/server.sh" stock
fi
if [[ " $* " == *" outside "* ]]; then
	"$ROOT/tools/released.sh"
elif [[ ${CLUSTER_BUILD:-} == [0-9]* ]]; then
	"$ROOT/tools/released.sh" "$CLUSTER_BUILD"
fi
if [[ " ${suites[*]} " == *" tap "* && "${arguments[*]:-stock_differential}" == *stock_differential* ]]; then
	"$ROOT/tools/wal2json.sh" "$flavour"
fi
open_sandbox "$flavour"
verdicts=$TMPDIR/verdicts

if "$every_suite"; then
	run_every_suite
else
	for suite in "${suites[@]}"; do
		run_suite "$suite" "${arguments[@]}"
	done
fi

cat "$verdicts"
passed=$(grep -c ^passed "$verdicts" || true)
failed=$(grep -c ^FAILED "$verdicts" || true)
[ "$failed" = 0 ] || echo "Logs and diffs are in $RESULTS_DIR"
echo "suites: $passed passed, $failed failed"
[ "$failed" = 0 ]
