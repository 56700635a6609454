# shellcheck shell=bash
# A throwaway directory in which the servers' user runs tests and benchmarks.

# Prefers tmpfs: modelled disks repeat best there, and real syncs cost nothing.
scratch_parent() {
	local free_gigabytes
	free_gigabytes=$(df --output=avail -BG /dev/shm 2>/dev/null | tr -dc 0-9 || true)
	if [ "${free_gigabytes:-0}" -ge 8 ] && [ -w /dev/shm ]; then
		echo /dev/shm
	else
		echo "$BUILD_DIR"
	fi
}

give_to_server_user() {
	if is_root; then
		chown -R "$SERVER_USER" "$@"
	fi
}

RESULTS_DIR=${RESULTS_DIR:-$BUILD_DIR/results}

# A test that was killed leaves its servers behind.
stop_leftover_servers() {
	local pid_file pid
	while IFS= read -r pid_file; do
		pid=$(sed -n 1p "$pid_file" 2>/dev/null) || continue
		if [ "$(as_server_user readlink "/proc/$pid/cwd")" = "${pid_file%/*}" ]; then
			as_server_user pg_ctl stop -s -m immediate -t 10 -D "${pid_file%/*}" || true
		fi
	done < <(find "$@" -name postmaster.pid 2>/dev/null)
}

close_sandbox() {
	stop_leftover_servers "$SANDBOX" "$REAL_DISK_DIR"
	mkdir -p "$RESULTS_DIR"
	rsync -r "$TESTLOGDIR/" "$RESULTS_DIR/"
	rm -rf "$SANDBOX" "$REAL_DISK_DIR"
}

# open_sandbox FLAVOUR: copies the tests in and sets their environment.
open_sandbox() {
	local prefix=$BUILD_DIR/$1
	SANDBOX=$(mktemp -d "$(scratch_parent)/pg_headway.XXXXXX")
	REAL_DISK_DIR=$(mktemp -d "$BUILD_DIR/real-disk.XXXXXX")
	export SANDBOX REAL_DISK_DIR
	export TESTDATADIR=$SANDBOX/data TESTLOGDIR=$SANDBOX/log TMPDIR=$SANDBOX/tmp
	trap close_sandbox EXIT
	trap 'exit 130' INT TERM

	mkdir "$TESTDATADIR" "$TESTLOGDIR" "$TMPDIR" "$SANDBOX/project"
	rsync -r --exclude=/build --exclude=/debs --exclude=/.git --exclude='*.o' --exclude='*.so' --perms "$ROOT/" "$SANDBOX/project/"
	give_to_server_user "$SANDBOX" "$REAL_DISK_DIR"
	cd "$SANDBOX/project" || exit

	# The user's own servers and settings stay out of it.
	unset PGDATA PGDATABASE PGHOST PGHOSTADDR PGPORT PGUSER PGOPTIONS PGSERVICE PSQLRC TEMP_CONFIG
	export HOME=$SANDBOX LC_ALL=C LANG=C PATH=$prefix/bin:$PATH
	export PERL5LIB=$SANDBOX/project/t/lib:$SANDBOX/project/bench/lib:$PATCHED_TREE/src/test/perl
	export PG_REGRESS=$prefix/lib/pgxs/src/test/regress/pg_regress
	export SERVER_OBJECTS=$BUILD_DIR/obj-$1 STOCK_PREFIX=$BUILD_DIR/stock RELEASES_DIR=$BUILD_DIR/releases
	export SERVER_FLAVOUR=$1 HEADWAY_PREFIX=$prefix RIG_DIR=$BUILD_DIR/obj-extension-$1/rig

	export INITDB_TEMPLATE=$SANDBOX/template
	logged "$BUILD_DIR/logs/initdb.log" "Making a template cluster" \
		as_server_user initdb --no-sync --auth=trust --encoding=UTF8 --pgdata="$INITDB_TEMPLATE"
}
