#!/usr/bin/env bash
# Builds sql_exporter with Go, into build/sql_exporter.

# shellcheck source=tools/common.sh
. "$(dirname "$0")/common.sh"

module=github.com/burningalchemist/sql_exporter@v0.0.0-20260928100718-e19ac2aef3d7
home=$BUILD_DIR/sql_exporter
[ ! -x "$home/sql_exporter" ] || exit 0

# Its drivers for other databases would take most of the time.
build() {
	go mod download "$module" &&
		cp -r --no-preserve=mode "$(go env GOMODCACHE)/$module" "$home" &&
		printf 'package sql_exporter\n\nimport _ "github.com/lib/pq"\n' >"$home/drivers.go" &&
		go build -C "$home" -buildvcs=false ./cmd/sql_exporter
}

rm -rf "$home"
logged "$BUILD_DIR/logs/sql_exporter.log" "Building sql_exporter with Go" build
