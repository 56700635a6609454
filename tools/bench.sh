#!/usr/bin/env bash
# Builds an optimised server and runs the demo or the benchmark on it.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"
# shellcheck source=tools/sandbox.sh
. "$ROOT/tools/sandbox.sh"

mode=${1:-}
case $mode in
demo) "$ROOT/tools/packages.sh" build ;;
bench) "$ROOT/tools/packages.sh" build bench ;;
*) die "usage: $0 demo|bench" ;;
esac
"$ROOT/tools/build.sh" release

# A link is the user's own stock build, which is not ours to overwrite.
if [ "$mode" = bench ] && [ ! -L "$BUILD_DIR/stock" ]; then
	"$ROOT/tools/server.sh" stock
fi
open_sandbox release

results=$BUILD_DIR/bench
mkdir -p "$results"
give_to_server_user "$results"

export PG_TEST_TIMEOUT_DEFAULT=${PG_TEST_TIMEOUT_DEFAULT:-900}
as_server_user perl bench/bench.pl "$mode" "$results" ||
	die "the $mode failed; the logs are in $RESULTS_DIR"
[ "$mode" = demo ] || say "Tables, CSV and charts are in $results"
