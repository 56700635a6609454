#!/usr/bin/env bash
# Puts the other projects' programs that t/full tests with into build/outside/bin.
# pg_auto_failover, pg_failover_slots and repmgr load into the server, so they are built
# against the installation of the named flavour, and go there.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

"$ROOT/tools/packages.sh" full failover

server=$BUILD_DIR/${1:-check}

# Release 2.2 is older than PostgreSQL 18.  It refuses that by its number, and
# needs a macro that 18 has dropped.
build_pg-auto-failover() {
	sed -i 's/PG_VERSION_NUM >= 180000/PG_VERSION_NUM >= 190000/' src/monitor/version_compat.h &&
		echo '#define GIT_VERSION "2.2"' >src/bin/pg_autoctl/git-version.h &&
		make -s -j"$JOBS" -C src/monitor CFLAGS=-w install &&
		make -s -j"$JOBS" -C src/bin/pg_autoctl CFLAGS='-w -O0 -DHAVE_LONG_INT_64' "LDFLAGS=-Wl,-rpath,$server/lib" install
}

# Release 1.1.0 is older too.  In 18 one function takes one more argument, and another one more lock.
build_pg-failover-slots() {
	sed -i -e 's/ReplicationSlotAcquire(remote_slot->name, true/&, false/' \
		-e 's/LWLockAcquire(ProcArrayLock, LW_EXCLUSIVE);/LWLockAcquire(ReplicationSlotControlLock, LW_EXCLUSIVE); &/' \
		-e 's/LWLockRelease(ProcArrayLock);/& LWLockRelease(ReplicationSlotControlLock);/' pg_failover_slots.c &&
		make -s COPT=-w install
}

build_repmgr() {
	./configure && make -s -j"$JOBS" COPT='-w -O0' "rpathdir=$server/lib" install
}

# build_for_server PACKAGE FILE: builds the package unless the server has that file of it.
build_for_server() {
	local source=$BUILD_DIR/obj-$1 tarball
	[ ! -e "$server/$2" ] || return 0
	tarball=$("$ROOT/tools/fetch.sh" "$1")
	rm -rf "$source"
	mkdir "$source"
	tar -xf "$tarball" -C "$source" --strip-components=1 --no-same-owner
	(cd "$source" && PATH=$server/bin:$PATH logged "$BUILD_DIR/logs/$1.log" "Building $1" "build_$1")
}

build_for_server pg-auto-failover bin/pg_autoctl
build_for_server pg-failover-slots lib/pg_failover_slots.so
build_for_server repmgr bin/repmgr
"$ROOT/tools/debezium.sh"
"$ROOT/tools/older_servers.sh"
"$ROOT/tools/sql_exporter.sh"

from_pypi=('patroni[etcd3]>=4,<5' 'barman>=3.14,<4')
from_debian=(etcd-server prometheus prometheus-postgres-exporter)
outside=$BUILD_DIR/outside

if [ "$(cat "$outside/installed" 2>/dev/null)" = "${from_pypi[*]} ${from_debian[*]}" ]; then
	exec "$ROOT/tools/pgbackrest.sh"
fi

# Unpacked and not installed, since installing would start them as services.
install_all() {
	/usr/bin/python3 -m venv --system-site-packages "$outside" &&
		"$outside/bin/pip" install "${from_pypi[@]}" &&
		env -C "$outside" apt-get download "${from_debian[@]}" &&
		find "$outside" -maxdepth 1 -name '*.deb' -print0 | xargs -0 -I{} dpkg-deb --extract {} "$outside/debian" &&
		ln -sr "$outside"/debian/usr/bin/* "$outside/bin"
}

rm -rf "$outside"
logged "$BUILD_DIR/logs/outside.log" "Installing ${from_pypi[*]} ${from_debian[*]}" install_all
echo "${from_pypi[*]} ${from_debian[*]}" >"$outside/installed"
"$ROOT/tools/pgbackrest.sh"
