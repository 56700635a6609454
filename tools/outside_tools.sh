#!/usr/bin/env bash
# Puts the other projects' programs that t/full tests with into build/outside/bin.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

"$ROOT/tools/packages.sh" full

from_pypi=('patroni[etcd3]>=4,<5' 'barman>=3.14,<4')
debian_server=$(apt-cache depends postgresql | sed -n 's/.*Depends: postgresql-\([0-9]*\)$/\1/p')
from_debian=(etcd-server prometheus prometheus-postgres-exporter postgresql-{,client-}"$debian_server")
outside=$BUILD_DIR/outside

if [ "$(cat "$outside/installed" 2>/dev/null)" = "${from_pypi[*]} ${from_debian[*]}" ]; then
	exit
fi

# Unpacked and not installed, since installing would start them as services.
install_all() {
	/usr/bin/python3 -m venv --system-site-packages "$outside" &&
		"$outside/bin/pip" install "${from_pypi[@]}" &&
		env -C "$outside" apt-get download "${from_debian[@]}" &&
		find "$outside" -maxdepth 1 -name '*.deb' -print0 | xargs -0 -I{} dpkg-deb --extract {} "$outside/debian" &&
		ln -sr "$outside"/debian/usr/bin/* "$outside/bin" &&
		ln -sr "$outside/debian/usr/lib/postgresql/$debian_server" "$outside/postgresql"
}

rm -rf "$outside"
logged "$BUILD_DIR/logs/outside.log" "Installing ${from_pypi[*]} ${from_debian[*]}" install_all
echo "${from_pypi[*]} ${from_debian[*]}" >"$outside/installed"
